"""What the readers and `check` make of today's models: experts, towers, heads and precisions."""

import dataclasses
import json
import shutil

import pytest
import torch
import yaml

from adapter_commons.catalog.rows import as_row, from_row
from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import as_one
from adapter_commons.identity.options import Options
from adapter_commons.store.files import Store, digest_of
from adapter_server.kinds import KINDS, read_adapter
from lora_bridge.factors import Factors, as_lora, canonical_factors
from lora_bridge.lora.merge import merge
from tests.support import families
from tests.support.family_checks import FamilyZoo
from tests.support.folders import edit_config, edit_tensors, rename_keys, tensors_of
from tests.support.models import TINY_BASE, describe, save_tiny_model
from tests.support.server import run_cli
from tests.unit.test_check import check as check

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAYER = "base_model.model.model.layers.0.mlp.experts"


def zoo_of(name, factory):
    return FamilyZoo(next(f for f in families.FAMILIES if f.name == name), factory.mktemp("zoo"))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return zoo_of("Qwen3-MoE", tmp_path_factory)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return zoo_of("Gemma 3", tmp_path_factory)


@pytest.fixture
def copy_of(mixture, tmp_path):
    folders = mixture.loras | mixture.classifiers.folders
    return lambda name: shutil.copytree(folders[name], tmp_path / name)


def refusal(folder, zoo, **options):
    with pytest.raises(AdapterError) as error:
        read_adapter(folder, describe(zoo.model), options=Options(**options))
    return str(error.value)


def changes(adapter):
    return {name: each.b @ each.a for name, each in canonical_factors(adapter.tensors).items()}


def test_the_table_of_models_is_the_list_that_is_tested():
    assert families.table() in families.PAGE.read_text(), "run: python -m tests.support.families"


def test_what_is_stored_reads_again_as_itself(mixture, gemma, tmp_path):
    store = Store(tmp_path)
    for zoo in (mixture, gemma):
        base = describe(zoo.model)
        for folder in (*zoo.loras.values(), *zoo.classifiers.folders.values()):
            parts = []
            # A tokenizer is no adapter by itself.
            for part in (p for p in read_adapter(folder, base).stored if p.kind in KINDS):
                with store.put(part) as stored:
                    again = read_adapter(store.path(stored.digest), base)
                assert (digest_of(again), again.kind) == (stored.digest, part.kind)
                assert (again.is_text_only, again.classes) == (part.is_text_only, part.classes)
                parts.append(stored)
            row = json.loads(json.dumps(as_row(as_one(parts))))
            assert from_row(row) == as_one(parts)
            assert row["kind"] == as_one(parts).kind


def test_a_stored_lora_with_many_modules_of_a_lower_rank_reads_again(tmp_path):
    """As on any large mixture, whose `gate_up_proj` has twice the rank of the rest."""
    ranks = {f"model.layers.{at}.self_attn.q_proj": 1 + (at == 0) for at in range(400)}
    factors = {name: Factors(torch.ones(r, 2), torch.ones(2, r)) for name, r in ranks.items()}
    with Store(tmp_path).put(as_lora(factors, "LORA", TINY_BASE)) as stored:
        again = read_adapter(Store(tmp_path).path(stored.digest), TINY_BASE)
    assert digest_of(again) == stored.digest


def test_loras_on_experts_merge_whatever_their_layout(mixture):
    base = describe(mixture.model)
    one, other = (read_adapter(mixture.loras[name], base) for name in ("experts", "per-expert"))
    merged = changes(merge([(one, 0.5), (other, -2)], base, 2**30))
    for name, change in changes(other).items():
        assert merged[name].allclose(0.5 * changes(one)[name] - 2 * change, atol=1e-5)


def test_experts_that_are_left_out_or_share_a_factor(mixture, copy_of):
    folder, base = copy_of("per-expert"), describe(mixture.model)
    whole, saved = changes(read_adapter(folder, base)), tensors_of(folder)
    edit_tensors(folder, {key: None for key in saved if ".experts.1." in key or "up_proj" in key})
    for name, change in changes(read_adapter(folder, base)).items():
        expected = whole[name].clone()
        if ".experts." in name:
            expected[1], expected[:, 192:] = 0, 0
        assert change.allclose(expected, atol=1e-6)
    # Tinker's layout.
    a, b = torch.randn(4, 4, 192), torch.randn(1, 128, 4)
    stacked = {f"{LAYER}.w2.lora_A.weight": a, f"{LAYER}.w2.lora_B.weight": b}
    edit_tensors(folder, dict.fromkeys(saved) | stacked)
    edit_config(folder, target_modules=["w2"])
    (change,) = changes(read_adapter(folder, base)).values()
    assert change.allclose(1.5 * b @ a, atol=1e-5)


def test_experts_that_cannot_be_served_are_refused_by_name(mixture, copy_of):
    folder = copy_of("experts")
    edit_config(folder, target_parameters=["experts.down_proj", "gate.weight"])
    assert "name 1 parameters" in refusal(folder, mixture)
    folder = copy_of("gate-up")
    pairs = [(key, key.replace("_A", "_B")) for key in tensors_of(folder) if "_A" in key]
    saved = tensors_of(folder)
    edit_tensors(folder, {k: saved[o].T.contiguous() for p in pairs for k, o in (p, p[::-1])})
    assert "swapped the inputs and outputs" in refusal(folder, mixture)
    folder = copy_of("per-expert")
    edit_config(folder, use_dora=True)
    assert "DoRA or lora_bias on experts" in refusal(folder, mixture)
    edit_config(folder, use_dora=False)
    rename_keys(folder, ".experts.3.", ".experts.4.")
    assert "do not fit the base model's experts" in refusal(folder, mixture)


def test_check_names_the_flag_for_experts(check, mixture):
    def said(name, *flags):
        return check(mixture.loras[name], *flags, model=mixture.model)[1]

    assert "It fits, with no further flag" in said("usual")
    assert "Start the server with: --enable-expert-adapters" in said("seven")
    assert "restart with --enable-expert-adapters" in said("seven", "--no-enable-expert-adapters")
    assert "add `experts` to it" in said("down", "--lora-target-modules", "q_proj")
    assert "without it" in said("down", "--enable-expert-parallel")


def test_a_classifier_that_cannot_be_served_is_refused_by_name(check, mixture, copy_of):
    folder = copy_of("guard")
    said = check(folder, "--label-names", "a, b,c", model=mixture.model)[1]
    assert "served as a classifier: rank 4, with the labels ['a', 'b', 'c']" in said
    assert "has 2 different names" in refusal(folder, mixture, label_names="a,b,a")
    assert "only classifiers take" in refusal(mixture.loras["usual"], mixture, label_names="a")
    edit_config(folder, task_type="TOKEN_CLS")
    assert "its task_type is 'TOKEN_CLS'" in refusal(folder, mixture)
    edit_config(folder, task_type="SEQ_CLS")
    one = {"problem_type": "single_label_classification"}
    assert "would always win" in refusal(copy_of("reward"), mixture, **one)
    for weight, words in [
        (torch.ones(3, 7), "its head reads 7 values"),
        (torch.ones(320, 128), "train it with 1 to 319"),
        (torch.full((3, 128), torch.nan), "holds NaN"),
        (None, "draw its head at random"),
    ]:
        edit_tensors(folder, {"base_model.model.score.weight": weight})
        assert words in refusal(folder, mixture)


def test_the_options_of_earlier_releases_keep_their_fingerprint():
    assert (Options().as_text(), Options(task=2).as_text()) == ("", '{"task":2,"scale":null}')
    assert Options.model_validate(yaml.safe_load("label_names: [a, b]")) == Options(
        label_names="a,b"
    )


@pytest.mark.parametrize(
    ("trained_on", "served", "method", "words"),
    [
        ("unsloth/Qwen3-4B-unsloth-bnb-4bit", "Qwen/Qwen3-4B", None, "unquantised weights"),
        ("unsloth/qwen3-4b-bnb-4bit", "Qwen/Qwen3-4B-AWQ", "awq", "quantised (awq) weights"),
        ("Qwen/Qwen3-4B", "RedHatAI/Qwen3-4B-quantized.w4a16", "gptq", "quantised (gptq) weights"),
        ("unsloth/Qwen3-8B-bnb-4bit", "Qwen/Qwen3-4B", None, "make sure that they are the same"),
    ],
)
def test_the_warning_for_another_precision(trained_on, served, method, words):
    base = dataclasses.replace(describe(served), quantization=method)
    (warning,) = base.mismatch_warnings(trained_on)
    assert words in warning


_BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}


@pytest.mark.parametrize(
    ("architecture", "changes", "flags", "words"),
    [
        ("qwen3_5_text", {}, ["--dtype", "float32"], "use --dtype bfloat16"),
        ("llama", {"head_dim": 48}, [], "attention heads of size 48"),
        ("llama", {}, ["--tensor-parallel-size", "3"], "has 4 attention heads"),
        (
            "llama",
            {},
            ["--hf-overrides", json.dumps({"quantization_config": _BITSANDBYTES})],
            "pip install vllm-bnb-plugin",
        ),
        ("llama", {}, ["--max-model-len", "9999"], "max_model_len (9999) is greater"),
        ("llama", {}, ["--enable-expert-adapters"], "this model has none"),
        ("llama", {}, ["--block-size", "48"], "a multiple of 32"),
        ("llama", {}, ["--load-format", "dummy"], "random weights"),
        ("codegen", {"rotary_dim": 16}, [], "vLLM cannot run 'CodeGenForCausalLM'"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(
    check, llama_zoo, tmp_path, architecture, changes, flags, words
):
    model = save_tiny_model(architecture, tmp_path, **changes)
    message = check(llama_zoo.prompts["short"], *flags, model=model)[0]
    assert words in message
    assert "\n" not in message
    assert len(message) < 1000


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "check"])
def test_a_missing_torchvision_is_named(gemma, tmp_path, command):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torchvision'] = None")
    # `check` finds the model already inspected, as after a start in another environment.
    env = {"PYTHONPATH": str(tmp_path)} | (
        {"VLLM_CACHE_ROOT": str(tmp_path)} if command == "serve" else {}
    )
    given = [gemma.loras["all"], "--model"] if command == "check" else []
    result = run_cli(command, *given, gemma.model, env=env)
    (line,) = result.stderr.splitlines()
    assert "needs torchvision, which is missing; run `make setup`" in line
    assert "Traceback" not in result.stdout
