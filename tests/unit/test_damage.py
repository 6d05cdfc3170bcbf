"""Whatever is wrong with a folder, the reader returns an adapter or a clear refusal."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adapter_commons.errors import AdapterError
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_layout import ADAPTER_FILES, CONFIG_FILE, WEIGHTS_FILE
from adapter_server.kinds import read_adapter
from tests.support.folders import edit_config, edit_tensors, tensors_of

ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 10**9, 10**30, 0.5, 1e308, float("nan"), "", "(", "pissa", "\ud800"),
    *("LOHA", "VERA", "ADALORA", "TRAINABLE_TOKENS", "PREFIX_TUNING", "MULTITASK_PROMPT_TUNING"),
    *([], [0], [-1], [1, 1], [10**30], ["x"], {}, {"q_proj": 0}, {"(": 1}, {"lm_head": [1]}),
]
TENSOR_FAULTS = [
    lambda tensor: None,
    lambda tensor: tensor[:0],
    lambda tensor: tensor[..., :0],
    lambda tensor: tensor[:1],
    lambda tensor: tensor[..., :1].contiguous(),
    lambda tensor: tensor[None],
    lambda tensor: tensor.flatten(),
    lambda tensor: tensor.sum(),
    lambda tensor: tensor.long(),
    lambda tensor: tensor.to(torch.float8_e4m3fn),
    lambda tensor: tensor * torch.inf,
    lambda tensor: tensor.double() * 1e300,
]
KEY_FAULTS = [("layers.0", "layers.9"), ("q_proj", "lm_head"), ("base_model.", ""), (".", "")]


def damage_config(folder, pick):
    keys = json.loads((folder / CONFIG_FILE).read_text())
    edit_config(folder, **{pick(sorted(keys)): pick(ODD_VALUES)})


def damage_tensor(folder, pick):
    tensors = tensors_of(folder)
    key = pick(sorted(tensors))
    edit_tensors(folder, {key: pick(TENSOR_FAULTS)(tensors[key])})


def damage_key(folder, pick):
    tensors = tensors_of(folder)
    key = pick(sorted(tensors))
    edit_tensors(folder, {key: None} | {key.replace(*pick(KEY_FAULTS)): tensors[key]})


def damage_bytes(folder, pick):
    file = folder / pick([CONFIG_FILE, WEIGHTS_FILE])
    content, at = file.read_bytes(), pick(range(400))
    file.write_bytes(content[:at] + pick([b"", b"\xff" + content[at + 1 :], b"9" + content[at:]]))


def damage_file(folder, pick):
    file = folder / pick(ADAPTER_FILES)
    file.parent.mkdir(exist_ok=True)
    file.unlink(missing_ok=True)
    pick([Path.touch, Path.mkdir, lambda f: f.symlink_to(f), lambda f: f.write_text("[" * 9999)])(
        file
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_damaged_folder_gives_an_adapter_or_a_refusal(types_zoo, llama_zoo, tiny_base, data):
    def pick(choices):
        return choices[data.draw(st.integers(0, len(choices) - 1))]

    sources = types_zoo.prompts | types_zoo.loras | {"table": llama_zoo.loras["table"]}
    name = pick(sorted(sources))
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(sources[name], Path(scratch, name))
        if pick([True, False]):
            damage_config(folder, pick)
        pick([damage_config, damage_tensor, damage_key, damage_bytes, damage_file])(folder, pick)
        try:
            adapter = read_adapter(folder, tiny_base, 2**24, Options(**types_zoo.options[name]))
        except AdapterError as error:
            assert "; " in str(error), "a refusal gives a cause, then a remedy"
            assert scratch not in str(error)
        else:
            assert adapter.tensors
            assert all(t.numel() and t.isfinite().all() for t in adapter.tensors.values())
