"""The fingerprint of base weights tells other weights from the same ones in other files."""

import asyncio
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import UNKNOWN
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.weights import measure_weights
from adapter_commons.store.folder import open_store
from adapter_server.startup.base_weights import WeightsAtStart
from tests.support.models import load_model

EMBEDDING, MATRIX, NORM = "model.embed_tokens.weight", "model.up.weight", "model.norm.weight"


def large_tensors():
    """Both matrices are too large to be read whole."""
    shapes = {EMBEDDING: (5000, 256), MATRIX: (1024, 1024), NORM: (256,)}
    return {
        name: (torch.arange(torch.Size(shape).numel()) % 251).view(shape).bfloat16()
        for name, shape in shapes.items()
    }


def fingerprint(tensors, folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return measure_weights(folder).fingerprint


def test_the_fingerprint_is_the_one_that_catalogs_hold(tmp_path):
    assert fingerprint(large_tensors(), tmp_path) == "d81b7824959299e1db139801ab4cc21f"


def test_a_copy_and_other_shards_are_the_same_weights(tiny_llama, tmp_path):
    load_model(tiny_llama).save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    copy = shutil.copytree(tiny_llama, tmp_path / "copy", copy_function=shutil.copyfile)
    whole, shards = measure_weights(copy), measure_weights(tmp_path / "shards")
    assert (len(whole.stamps), len(shards.stamps) > 5) == (1, True)
    assert whole.fingerprint == shards.fingerprint != UNKNOWN
    next(iter(shards.stamps)).unlink()
    assert measure_weights(tmp_path / "shards").fingerprint == UNKNOWN


def test_saving_again_leaves_the_same_weights(tmp_path):
    tensors = large_tensors()
    forms = [
        tensors,
        {name: tensor.float() for name, tensor in tensors.items()},
        {f"language_model.{name}": tensor for name, tensor in tensors.items()},
        tensors | {"lm_head.weight": tensors[EMBEDDING]},
        tensors | {"model.rotary_emb.inv_freq": torch.ones(4)},
    ]
    assert len({fingerprint(form, tmp_path) for form in forms}) == 1


def test_one_changed_tensor_or_token_makes_other_weights(tmp_path):
    tensors = large_tensors()

    def edited(name, place):
        changed = tensors[name].clone()
        changed[place] += 2
        return tensors | {name: changed}

    forms = [tensors, edited(MATRIX, slice(None)), edited(MATRIX, (slice(None), 5))]
    forms += [edited(NORM, 17), *(edited(EMBEDDING, token) for token in (20, 4321))]
    forms += [tensors | {"lm_head.weight": tensors[EMBEDDING] + 2}]
    forms += [tensors | {MATRIX: tensors[MATRIX].to(torch.int8)}]
    assert len({fingerprint(form, tmp_path) for form in forms}) == len(forms)


def test_of_a_70b_model_little_is_read_beside_its_embedding_and_head(tmp_path, monkeypatch):
    header, end, read = {}, 0, []
    for layer in range(80):
        for name, rows in enumerate((8192, 1024, 1024, 8192, 28672, 28672, 28672)):
            start, end = end, end + rows * 8192 * 2
            facts = {"dtype": "BF16", "shape": [rows, 8192], "data_offsets": [start, end]}
            header[f"model.layers.{layer}.{name}.weight"] = facts
    text, preadv = json.dumps(header).encode(), os.preadv
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.write(len(text).to_bytes(8, "little") + text)
        sparse.truncate(8 + len(text) + end)
    monkeypatch.setattr(os, "preadv", lambda *args: read.append(size := preadv(*args)) or size)
    assert measure_weights(tmp_path).fingerprint != UNKNOWN
    assert end > 136e9 and sum(read) < 40e6


def test_each_revision_of_a_hub_model_is_known_by_its_weights(tmp_path):
    repo, tensors = tmp_path / "hub" / "models--a--b", large_tensors()
    first, readme, retrained, pickled = (digit * 40 for digit in "1234")
    for commit in (first, readme):
        same = fingerprint(tensors, repo / "snapshots" / commit)
    other = fingerprint(tensors | {NORM: tensors[NORM] + 2}, repo / "snapshots" / retrained)
    (repo / "refs").mkdir()
    (repo / "refs" / "v2").write_text(retrained)

    async def at_start(revision, commit):
        start = WeightsAtStart(Checkpoint("a/b", revision, str(repo.parent)), commit)
        return (await start.loaded(folder.catalog.starts)).fingerprint

    starts = [(None, first), (None, readme), ("v2", None), ("v2", first), (None, pickled)]
    with open_store(tmp_path / "store", "a/b", 5) as folder:
        found = [asyncio.run(at_start(*start)) for start in starts]
    assert found == [same, same, other, same, pickled]


def test_weights_that_change_while_the_engine_loads_stop_the_start(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")

    async def start():
        weights = WeightsAtStart(Checkpoint(str(model)), None)
        await weights._early
        fingerprint(load_file(model / "model.safetensors") | {NORM: torch.ones(3)}, model)
        await weights.loaded(folder.catalog.starts)

    with open_store(tmp_path / "store", "m", 5) as folder:
        with pytest.raises(StartupError, match="changed while the engine loaded"):
            asyncio.run(start())
        assert folder.catalog.starts.first() is None
