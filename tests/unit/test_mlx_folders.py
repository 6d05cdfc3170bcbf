"""Folders in MLX-LM's format. `tests/engine/test_mlx.py` compares with MLX itself."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter_commons.admission.limits import Room
from adapter_commons.errors import AdapterError, ForbiddenError, TooLargeError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.options import NO_OPTIONS
from adapter_commons.sources.marks import folder_mark
from adapter_commons.sources.mlx_names import MODEL_TYPES
from adapter_commons.sources.source import confine
from adapter_server.kinds import read_adapter
from adapter_server.releases.watch import Watcher
from lora_bridge.factors import canonical_factors
from tests.support.folders import edit_config
from tests.support.memory_workers import manager_in_memory
from tests.support.mlx_folders import save_as_mlx
from tests.support.models import VOCAB, WIDTH, describe, save_tiny_model, with_own_head
from tests.support.saved import lora
from tests.support.server import ROOT
from tests.support.zoo import Zoo
from tests.unit.test_bucket import s3  # noqa: F401 (a fixture)
from tests.unit.test_check import check  # noqa: F401 (a fixture)
from tests.unit.test_hub import hub  # noqa: F401 (a fixture)
from tests.unit.test_named_adapters import digests, read  # noqa: F401 (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WEIGHTS, EARLIER = "adapters.safetensors", "0000100_adapters.safetensors"
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(llama_zoo, tmp_path):
    return save_as_mlx(llama_zoo.loras["qv"], tmp_path / "runs" / "mac")


def edit_weights(folder, changes):
    tensors = load_file(folder / WEIGHTS, backend="pread") | changes
    save_file({key: each for key, each in tensors.items() if each is not None}, folder / WEIGHTS)


def factors_for(module, inputs=WIDTH, outputs=WIDTH):
    return {f"{module}.lora_a": torch.randn(inputs, 4), f"{module}.lora_b": torch.randn(4, outputs)}


def refusal(folder, base):
    with pytest.raises(AdapterError) as caught:
        read_adapter(folder, base)
    return str(caught.value)


def test_every_source_gives_the_adapter_that_peft_saved(read, folder, llama_zoo, tiny_base):  # noqa: F811
    adapter = read(folder.parent, "mac")
    assert digests(adapter) == digests(read_adapter(llama_zoo.loras["qv"], tiny_base))
    assert not adapter.warnings


def test_dora_and_both_ends_are_those_of_peft(tiny_llama, tiny_base, tmp_path):
    zoo = Zoo(tiny_llama, tmp_path)
    zoo.add("dora", lora("q_proj", "down_proj", "lm_head", use_dora=True))
    zoo.add("ends", lora("embed_tokens", "lm_head"))
    for name, source in zoo.loras.items():
        own = read_adapter(save_as_mlx(source, tmp_path / "mlx" / name), tiny_base)
        assert digests(own) == digests(read_adapter(source, tiny_base))


def test_a_lora_on_the_embedding_reaches_a_tied_head(folder, tmp_path):
    model = save_tiny_model("qwen3", tmp_path / "tied")
    edit_weights(folder, factors_for("model.embed_tokens", VOCAB))
    factors = canonical_factors(read_adapter(folder, describe(model)).tensors)
    embedding, head = factors["model.embed_tokens"], factors["lm_head"]
    torch.testing.assert_close(head.b @ head.a, (embedding.b @ embedding.a).T)
    for unsure in (with_own_head(model), save_tiny_model("gemma3_text", tmp_path / "gemma")):
        assert "do not say whether MLX-LM had tied" in refusal(folder, describe(unsure))


def test_experts_of_older_releases_have_their_first_dimensions_joined(folder, tmp_path):
    base = describe(save_tiny_model("mixtral", tmp_path / "model", num_local_experts=3))
    module, a = "model.layers.1.block_sparse_moe.switch_mlp.up_proj", torch.randn(3, 4, WIDTH)
    edit_weights(folder, {f"{module}.lora_a": a, f"{module}.lora_b": torch.randn(3, 192, 4)})
    new = read_adapter(folder, base)
    assert new.expert_rank == 4
    edit_weights(folder, {f"{module}.lora_a": a.flatten(0, 1)})
    assert digests(read_adapter(folder, base)) == digests(new)
    edit_weights(folder, {f"{module}.lora_a": a[:1]})
    assert "do not fit" in refusal(folder, base)


def test_alpha_counts_only_where_the_release_applied_it(folder, tiny_base):
    def read_with(scale, alpha, **arguments):
        parameters = {"rank": 4, "scale": scale} | ({"alpha": alpha} if alpha else {})
        text = json.dumps({"lora_parameters": parameters, **arguments})
        (folder / "adapter_config.json").write_text(text)
        return digests(read_adapter(folder, tiny_base))

    expected = read_with(20, None)
    assert read_with(10, None) != expected
    assert read_with(20, 16, fine_tune_type="lora", num_layers=16) == expected
    assert read_with(10, 8, lora_layers=16) == expected
    assert read_with(20, 4, lora_layers=16, use_dora=False) == expected
    with pytest.raises(AdapterError, match=r"remove alpha .* set scale to 20$"):
        read_with(10, 8, lora_layers=16, use_dora=False)
    assert read_with(20, None, lora_layers=16, use_dora=False) == expected
    with pytest.raises(AdapterError, match="its config says DoRA"):
        read_with(20, None, lora_layers=16, use_dora=True)


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        ({"fine_tune_type": "full", "lora_parameters": None}, {}, "whole layers"),
        ({"fine_tune_type": "dora"}, {}, "its config says DoRA"),
        ({"lora_parameters": {"rank": 4, "alpha": 16}}, {}, "lora_parameters.scale"),
        ({"lora_parameters": {"rank": 9, "scale": 2}}, {}, "at the rank 9 of its config"),
        ({}, {f"{QUERY}.m": torch.ones(256)}, "its config says LoRA"),
        ({}, {f"{QUERY}.lora_b": None}, "of one run of mlx_lm.lora"),
        ({}, {f"{QUERY}.lora_a": torch.tensor(1.0)}, "do not fit"),
        ({}, {f"{QUERY}.lora_a": torch.full((WIDTH, 4), torch.nan)}, "NaN"),
        ({}, {"model.norm.weight": torch.ones(WIDTH)}, "no part of a LoRA"),
        ({}, factors_for(f"language_model.{QUERY}"), "two sets of factors"),
        ({}, factors_for("model.embed_tokens_per_layer"), "only the tokens'"),
        ({"model": "org/big"}, factors_for("model.layers.9.mlp.up_proj"), "'big', but the server"),
    ],
)
def test_a_refusal_names_its_cause(folder, tiny_base, config, tensors, words):
    edit_config(folder, **config)
    edit_weights(folder, tensors)
    assert words in refusal(folder, tiny_base)


def test_a_model_that_was_not_compared_is_refused(folder, tmp_path):
    base = describe(save_tiny_model("gpt2", tmp_path / "model"))
    assert "'gpt2' are not known to equal" in refusal(folder, base)
    page = (ROOT / "docs/trainers.md").read_text()
    assert [name for name in MODEL_TYPES if f"`{name}`" not in page] == []


def test_a_run_without_its_final_weights_says_so(folder, tiny_base):
    (folder / WEIGHTS).unlink()
    assert "copy a numbered checkpoint" in refusal(folder, tiny_base)


def test_a_quantised_base_gets_the_warning_of_qlora(folder, tiny_base):
    edit_config(folder, model="mlx-community/tiny-llama-4bit")
    (warning,) = read_adapter(folder, tiny_base).warnings
    assert "that model in another precision" in warning


def test_pefts_weights_win_beside_those_of_mlx(folder, llama_zoo, tiny_base, tmp_path):
    both = shutil.copytree(llama_zoo.loras["qv"], tmp_path / "both")
    shutil.copy(folder / EARLIER, both / WEIGHTS)
    adapter = read_adapter(both, tiny_base)
    assert digests(adapter) == digests(read_adapter(folder, tiny_base))
    assert f"{WEIGHTS!r} are not applied" in adapter.warnings[0]


def test_its_weights_keep_to_the_limit_and_the_roots(folder, tiny_base, tmp_path):
    with pytest.raises(TooLargeError, match=WEIGHTS):
        read_adapter(folder, tiny_base, 1000)
    (folder / WEIGHTS).symlink_to((folder / WEIGHTS).rename(tmp_path / WEIGHTS))
    with pytest.raises(ForbiddenError):
        confine(folder, [folder.parent])


def test_new_weights_are_a_change_and_a_new_checkpoint_is_none(folder, tiny_base, tmp_path):
    """Each scan is by a new watcher, as after a restart."""
    marks = []

    async def version_after(change):
        change()
        marks.append(folder_mark(folder, NO_OPTIONS))
        rooms = {Kind.LORA: Room(1, 8, 2, 1)}
        async with manager_in_memory(tmp_path / "store", tiny_base, rooms=rooms) as (manager, _):
            watcher = Watcher(folder.parent, manager.changes, errors := {}, ())
            await watcher.scan(0), await watcher.scan(50)
            assert not errors
            return manager.registry.entry("mac").current.number

    changes = [
        lambda: None,
        lambda: shutil.copy(folder / WEIGHTS, folder / "0000200_adapters.safetensors"),
        lambda: shutil.copy(folder / EARLIER, folder / WEIGHTS),
    ]
    assert [asyncio.run(version_after(change)) for change in changes] == [1, 1, 2]
    assert marks[0] == marks[1] != marks[2]


def test_check_says_that_it_fits(check, folder):  # noqa: F811
    code, output = check(folder)
    assert (code, "served as a LoRA: rank 4\nIt fits" in output) == (0, True)
