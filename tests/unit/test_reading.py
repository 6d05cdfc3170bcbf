"""Adapter folders as people save them, good and bad."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter_commons.errors import AdapterError
from adapter_commons.names import check_name
from adapter_commons.peft_layout import CONFIG_FILE, WEIGHTS_FILE
from adapter_commons.store import Store
from adapter_server.families import read_adapter
from lora_bridge.fit import check_modules, check_rank
from lora_bridge.reader import LinearShape, module_shapes
from tests.support.models import TINY_BASE
from tests.support.zoo import Zoo

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def copy_of(llama_zoo, tmp_path):
    sources = llama_zoo.prompts | llama_zoo.loras
    return lambda name: shutil.copytree(sources[name], tmp_path / name)


def edit_config(folder, **changes):
    file = folder / CONFIG_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = {key: value.clone() for key, value in load_file(folder / WEIGHTS_FILE).items()}
    tensors = {key: value for key, value in (tensors | changes).items() if value is not None}
    save_file(tensors, folder / WEIGHTS_FILE)


def refusal(folder, base=TINY_BASE):
    with pytest.raises(AdapterError) as error:
        read_adapter(folder, base)
    assert "; " in str(error.value), "a refusal gives a cause, then a remedy"
    return str(error.value)


def with_bom_and_crlf(folder):
    file = folder / CONFIG_FILE
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))


def as_old_pickle(folder):
    torch.save(load_file(folder / WEIGHTS_FILE), folder / "adapter_model.bin")
    (folder / WEIGHTS_FILE).unlink()


def as_trainer_checkpoint(folder):
    for extra in ("optimizer.pt", "tokenizer.json", "training_args.bin", "adapter_model.bin"):
        (folder / extra).write_text("not an adapter")


def in_a_subfolder(folder):
    shutil.move(folder, folder.with_name("moved"))
    shutil.move(folder.with_name("moved"), folder / "named")


def from_a_newer_peft(folder):
    edit_config(folder, a_future_key={"x": 1})


@pytest.mark.parametrize("name", ["short", "patterned"])
@pytest.mark.parametrize(
    "change",
    [with_bom_and_crlf, as_old_pickle, as_trainer_checkpoint, in_a_subfolder, from_a_newer_peft],
)
def test_ordinary_variations_give_the_same_digest(copy_of, tmp_path, name, change):
    folder, store = copy_of(name), Store(tmp_path)
    with store.put(read_adapter(folder, TINY_BASE)) as clean:
        change(folder)
    for source in (folder, store.path(clean.digest)):
        with store.put(read_adapter(source, TINY_BASE)) as again:
            assert again == clean


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("short", {"peft_type": "IA3"}, "peft_type 'IA3' is not served"),
        ("short", {"task_type": "SEQ_CLS"}, "'SEQ_CLS'"),
        ("short", {"num_virtual_tokens": 4}, "4 virtual tokens but its tensor has shape [3, 128]"),
        ("short", {"num_virtual_tokens": "many"}, "'num_virtual_tokens'"),
        ("qv", {"task_type": "SEQ_CLS"}, "'SEQ_CLS'"),
        ("qv", {"r": 8}, "rank 8 but the factors have shapes [4, 128]"),
        ("qv", {"r": 0}, "'r'"),
        ("qv", {"lora_alpha": float("nan")}, "'lora_alpha'"),
        ("qv", {"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ("qv", {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ("qv", {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
    ],
)
def test_a_bad_config_is_refused_by_name(copy_of, name, changes, words):
    folder = copy_of(name)
    edit_config(folder, **changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (
            "short",
            {"prompt_embeddings": torch.ones(3, 64)},
            "[3, 64] but the base model needs [3, 128]",
        ),
        ("short", {"prompt_embeddings": torch.full((3, 128), torch.nan)}, "NaN"),
        ("short", {"prompt_embeddings": torch.ones(3, 128).long()}, "floating-point"),
        ("short", {"prompt_embeddings": None}, "no tensor"),
        ("short", {"lm_head.weight": torch.ones(1)}, "'lm_head.weight'"),
        ("qv", {f"{Q}.lora_B.weight": None}, "lacks lora_A or lora_B"),
        ("qv", {f"{Q}.lora_A.weight": torch.full((4, 128), torch.inf)}, "infinite"),
        ("qv", {f"{Q}.base_layer.bias": torch.ones(1)}, "q_proj.base_layer.bias"),
    ],
)
def test_bad_tensors_are_refused_by_name(copy_of, name, changes, words):
    folder = copy_of(name)
    edit_tensors(folder, changes)
    assert words in refusal(folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, "embeddings or the output head"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embeddings or the output head"),
    ],
)
def test_what_peft_saves_beyond_plain_lora_is_refused(tiny_llama, tmp_path, options, words):
    assert words in refusal(Zoo(tiny_llama, tmp_path).save_lora("odd", **options))


def test_values_that_overflow_only_in_the_models_dtype(copy_of):
    prompt, lora, half = copy_of("short"), copy_of("qv"), replace(TINY_BASE, dtype=torch.float16)
    edit_tensors(prompt, {"prompt_embeddings": torch.full((3, 128), 1e5)})
    edit_config(lora, lora_alpha=1e8)
    for folder in (prompt, lora):
        read_adapter(folder, TINY_BASE)
        assert "too large for torch.float16" in refusal(folder, half)


def test_damaged_and_ambiguous_folders(copy_of, tmp_path):
    first, second = copy_of("short"), copy_of("qv")
    assert "one of the subfolders 'qv', 'short'" in refusal(tmp_path)
    assert "'missing' is not a folder" in refusal(tmp_path / "missing")
    (first / WEIGHTS_FILE).write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS pointer" in refusal(first)
    (first / WEIGHTS_FILE).unlink()
    assert f"no {WEIGHTS_FILE}" in refusal(first)
    for content, words in [
        (b'{"r": 8,}', "line 1 column"),
        (b"[]", "not valid"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b" " * 2**21, "over the limit"),
    ]:
        (second / CONFIG_FILE).write_bytes(content)
        assert words in refusal(second)


def test_a_soft_prompt_that_fills_the_context(llama_zoo):
    assert "--max-model-len" in refusal(
        llama_zoo.prompts["long"], replace(TINY_BASE, max_model_len=100)
    )


def test_a_soft_prompt_on_a_model_that_vllm_scales_differently(llama_zoo):
    falcon = replace(TINY_BASE, model_type="falcon_h1")
    assert "Falcon-H1" in refusal(llama_zoo.prompts["short"], falcon)


def test_doubts_about_the_base_model_are_warnings(copy_of):
    folder = copy_of("short")
    for same in (
        "org/Tiny-Llama",
        "C:\\models\\tiny-llama\\",
        "hub/models--org--tiny-llama/snapshots/1",
    ):
        edit_config(folder, base_model_name_or_path=same)
        assert read_adapter(folder, TINY_BASE).warnings == ()
    edit_config(folder, base_model_name_or_path="org/other", peft_version=None)
    other, old_gemma = read_adapter(folder, replace(TINY_BASE, model_type="gemma")).warnings
    assert "'other'" in other
    assert "multiply its rows by 11.3137" in old_gemma


def test_a_lora_must_fit_the_engine(llama_zoo):
    wanted = module_shapes(read_adapter(llama_zoo.loras["qv"], TINY_BASE).tensors)
    check_modules(wanted, wanted)
    with pytest.raises(AdapterError, match=r"\[256, 128\] but the base model's is \[512, 256\]"):
        check_modules(wanted, dict.fromkeys(wanted, LinearShape(512, 256)))
    with pytest.raises(AdapterError, match=r"rank 20 but slots hold rank 16.*--max-lora-rank 32"):
        check_rank(20, 16)


def test_names():
    for name in ("a", "team/sql-v2.1", "ft:model_3", "x" * 128):
        check_name(name)
    for name in ("", "a+b", "a@1", "a b", "../a", "a/../b", "a/", "a\n", "x" * 129):
        with pytest.raises(AdapterError, match="cannot name an adapter"):
            check_name(name)
