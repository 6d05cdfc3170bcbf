"""Adapter folders as people save them, good and bad."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from adapter_commons.admission.limits import Room
from adapter_commons.errors import AdapterError
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.identity.names import check_name
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE
from adapter_commons.store.files import Store
from adapter_server.kinds import read_adapter
from lora_bridge.fit import check_modules
from lora_bridge.lora.kind import Loras
from tests.support.folders import edit_config, edit_tensors, rename_keys, tensors_of
from tests.support.models import describe, save_tiny_model
from tests.support.zoo import Zoo

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def copy_of(llama_zoo, tmp_path):
    sources = llama_zoo.prompts | llama_zoo.loras
    return lambda name: shutil.copytree(sources[name], tmp_path / name)


@pytest.fixture
def refusal(tiny_base):
    def refusal(folder, base=tiny_base, **options):
        with pytest.raises(AdapterError) as error:
            read_adapter(folder, base, options=Options(**options))
        assert "; " in str(error.value), "a refusal gives a cause, then a remedy"
        return str(error.value)

    return refusal


def with_bom_and_crlf(folder):
    file = folder / CONFIG_FILE
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))


def as_old_pickle(folder):
    torch.save(load_file(folder / WEIGHTS_FILE), folder / "adapter_model.bin")
    (folder / WEIGHTS_FILE).unlink()


def as_trainer_checkpoint(folder):
    for extra in ("optimizer.pt", "rng_state.pth", "training_args.bin", "adapter_model.bin"):
        (folder / extra).write_text("not an adapter")


def in_a_subfolder(folder):
    shutil.move(folder, folder.with_name("moved"))
    shutil.move(folder.with_name("moved"), folder / "named")


def from_a_newer_peft(folder):
    edit_config(folder, a_future_key=None, use_a_future_option=False)


@pytest.mark.parametrize("name", ["short", "patterned", "prefix"])
@pytest.mark.parametrize(
    "change",
    [with_bom_and_crlf, as_old_pickle, as_trainer_checkpoint, in_a_subfolder, from_a_newer_peft],
)
def test_ordinary_variations_give_the_same_digest(copy_of, tmp_path, name, change, tiny_base):
    folder, store = copy_of(name), Store(tmp_path)
    with store.put(read_adapter(folder, tiny_base)) as clean:
        change(folder)
    for source in (folder, store.path(clean.digest)):
        with store.put(read_adapter(source, tiny_base)) as again:
            assert again == clean


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("short", {"peft_type": "OFT"}, "peft_type 'OFT' is not served"),
        ("short", {"task_type": "SEQ_CLS"}, "'SEQ_CLS'"),
        ("short", {"num_virtual_tokens": 4}, "4 virtual tokens but its tensor has shape [3, 128]"),
        ("short", {"num_virtual_tokens": "many"}, "'num_virtual_tokens'"),
        ("prefix", {"num_attention_heads": 4}, "[2, 4, 32] but the base model has [2, 2, 64]"),
        ("qv", {"task_type": "SEQ_CLS"}, "'SEQ_CLS'"),
        ("qv", {"r": 8}, "shape [4, 128] but its config"),
        ("qv", {"target_modules": ["q_proj"]}, "does not target 'model.layers.0.self_attn.v_proj'"),
        ("qv", {"layers_to_transform": [0]}, "does not target 'model.layers.1"),
        ("qv", {"exclude_modules": ".*q_proj"}, "does not target 'model.layers.0"),
        ("qv", {"r": 0}, "'r'"),
        ("qv", {"lora_alpha": float("nan")}, "'lora_alpha'"),
        ("qv", {"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ("qv", {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ("qv", {"alora_invocation_tokens": [-1]}, "alora_invocation_tokens"),
    ],
)
def test_a_bad_config_is_refused_by_name(copy_of, name, changes, words, refusal):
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
        ("short", {"prompt_embeddings": None, "rows": torch.ones(1)}, "no tensor"),
        ("short", {"lm_head.weight": torch.ones(1)}, "'lm_head.weight'"),
        ("qv", {f"{Q}.lora_B.weight": None}, "lacks lora_B"),
        ("qv", {f"{Q}.lora_A.weight": torch.full((4, 128), torch.inf)}, "infinite"),
        ("qv", {f"{Q}.base_layer.bias": torch.ones(1)}, "q_proj.base_layer.bias"),
    ],
)
def test_bad_tensors_are_refused_by_name(copy_of, name, changes, words, refusal):
    folder = copy_of(name)
    edit_tensors(folder, changes)
    assert words in refusal(folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "words"),
    [
        (peft.LoraConfig(modules_to_save=["o_proj"]), "self_attn.o_proj' whole (modules_to_save)"),
        (peft.LoraConfig(modules_to_save=["mlp"]), "layers.1.mlp' whole (modules_to_save)"),
        (peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (peft.LoraConfig(target_modules=["lm_head"], init_lora_weights="olora"), "changed lm_head"),
        (
            peft.IA3Config(target_modules=["up_proj"], feedforward_modules=["up_proj"]),
            "scales the input of 'model.layers.0.mlp.up_proj'",
        ),
        (peft.LoKrConfig(target_modules=["q_proj"]), "'LOKR' is not served"),
        (peft.LoHaConfig(r=32, target_modules=["q_proj"]), "rank 1024 is over vLLM's 512"),
    ],
)
def test_what_has_no_exact_form_is_refused(tiny_llama, tmp_path, config, words, refusal):
    assert words in refusal(Zoo(tiny_llama, tmp_path).add("odd", config))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tied_factors_that_differ_are_refused(tmp_path, refusal):
    model = save_tiny_model("qwen3", tmp_path / "tied")
    config = peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True)
    assert "ensure_weight_tying" in refusal(Zoo(model, tmp_path).add("a", config), describe(model))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_unchanged_bias_of_an_adapted_head_is_no_obstacle(tmp_path):
    model = save_tiny_model("phi", tmp_path / "phi")
    folder = Zoo(model, tmp_path).save_lora("head", target_modules=["lm_head"])
    assert any(key.endswith(".bias") for key in tensors_of(folder))
    assert read_adapter(folder, describe(model)).rank == 8


@pytest.mark.parametrize("wrapper", ["language_model.model", "_orig_mod.model"])
def test_keys_under_other_wrappers_are_remapped_with_a_warning(copy_of, tiny_base, wrapper):
    folder = copy_of("qv")
    clean = read_adapter(folder, tiny_base)
    rename_keys(folder, "model.layers", f"{wrapper}.layers")
    moved = read_adapter(folder, tiny_base)
    torch.testing.assert_close(moved.tensors, clean.tensors, atol=0, rtol=0)
    assert f"'{wrapper}.layers.0.self_attn.q_proj' is taken for" in moved.warnings[0]


def test_only_a_template_that_differs_from_the_base_models_is_kept(copy_of, tiny_base, refusal):
    folder = copy_of("qv")
    transformers.AutoTokenizer.from_pretrained(tiny_base.checkpoint.source).save_pretrained(folder)
    assert read_adapter(folder, tiny_base).chat_templates == {}
    (folder / "chat_template.jinja").write_bytes("a\r\nb".encode("utf-8-sig"))
    assert read_adapter(folder, tiny_base).chat_templates == {"default": "a\nb"}
    (folder / "chat_template.jinja").write_text("{% if %}")
    assert "not valid Jinja" in refusal(folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "old place"}))
    assert read_adapter(folder, tiny_base).chat_templates == {"default": "old place"}


def test_a_caikit_export(tmp_path, tiny_base, refusal):
    torch.save(torch.ones(5, 128), tmp_path / "decoder.pt")
    (tmp_path / "config.yml").write_text("verbalizer: 'Tweet: {{input}}'\nsize: !!python/tuple [1]")
    prompt = read_adapter(tmp_path, tiny_base)
    assert prompt.virtual_tokens == 5
    assert "'Tweet: {{input}}'" in prompt.warnings[0]
    torch.save(torch.ones(5, 128).to_sparse(), tmp_path / "decoder.pt")
    assert "dense" in refusal(tmp_path)
    torch.save(transformers.LlamaConfig(), tmp_path / "decoder.pt")
    assert "cannot be read as tensors" in refusal(tmp_path)
    (tmp_path / "encoder.pt").touch()
    assert "not tuned for a causal language model" in refusal(tmp_path)


def test_values_that_overflow_only_in_the_models_dtype(copy_of, tiny_base, refusal):
    prompt, lora, half = copy_of("short"), copy_of("qv"), replace(tiny_base, dtype=torch.float16)
    edit_tensors(prompt, {"prompt_embeddings": torch.full((3, 128), 1e5)})
    edit_config(lora, lora_alpha=1e8)
    for folder in (prompt, lora):
        read_adapter(folder, tiny_base)
        assert "too large for torch.float16" in refusal(folder, half)


def test_damaged_and_ambiguous_folders(copy_of, tmp_path, refusal):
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


def test_a_soft_prompt_that_fills_the_context(llama_zoo, tiny_base, refusal):
    assert "--max-model-len" in refusal(
        llama_zoo.prompts["long"], replace(tiny_base, max_model_len=100)
    )


def test_a_soft_prompt_on_a_model_that_vllm_scales_differently(llama_zoo, tiny_base, refusal):
    falcon = replace(tiny_base, model_type="falcon_h1")
    assert "Falcon-H1" in refusal(llama_zoo.prompts["short"], falcon)


def test_doubts_about_the_base_model_are_warnings(copy_of, tiny_base):
    folder = copy_of("short")
    for same in (
        "org/Tiny-Llama",
        "C:\\models\\tiny-llama\\",
        "hub/models--org--tiny-llama/snapshots/1",
    ):
        edit_config(folder, base_model_name_or_path=same)
        assert read_adapter(folder, tiny_base).warnings == ()
    edit_config(folder, base_model_name_or_path="org/other", peft_version=None)
    other, old_gemma = read_adapter(folder, replace(tiny_base, model_type="gemma")).warnings
    assert "'other'" in other
    assert "a `scale` of 11.3137" in old_gemma


def test_a_lora_must_fit_the_engine(llama_zoo, tiny_base):
    lora = read_adapter(llama_zoo.loras["qv"], tiny_base)
    wanted = Loras().shapes(lora, tiny_base)
    check_modules(wanted, wanted)
    with pytest.raises(AdapterError, match=r"\[256, 128\] but the base model's is \[512, 256\]"):
        check_modules(wanted, dict.fromkeys(wanted, LinearShape(512, 256)))
    with pytest.raises(AdapterError, match=r"rank 20 but slots hold rank 16.*--max-lora-rank 32"):
        Loras().check_room(replace(lora, rank=20), Room(1, 16, 1, 1))


def test_names():
    for name in ("a", "team/sql-v2.1", "ft:model_3", "x" * 128):
        check_name(name)
    for name in ("", "a+b", "a@1", "a b", "../a", "a/../b", "a/", "a\n", "x" * 129):
        with pytest.raises(AdapterError, match="cannot name an adapter"):
            check_name(name)
