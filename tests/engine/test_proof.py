"""The proof at a model's first start: what it catches, what it mends, and what it remembers."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import envs
from vllm.platforms import current_platform

from adapter_server.proof import table
from sweep.page import serving_a_lora
from tests.support.models import CONTEXT, save_tiny_model
from tests.support.old_faults import MODELS
from tests.support.parity import TOLERANCES, assert_parity, gap_to_peft, random_tokens
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.server import ONE_PROCESS, ROOT, SMALL_CACHE, Server, environment, run_cli
from tests.support.zoo import Zoo

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build"),
]
FLAGS = ["--dtype", "float32", *SMALL_CACHE]
PROVING = "Comparing a miniature"


def run_module(*arguments):
    env = environment() | ONE_PROCESS
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    said = result.stdout + result.stderr
    assert result.returncode == 0 and "Traceback" not in said, said[-4000:]


def new_home(folder):
    """A machine that has proved nothing yet."""
    caches = {"XDG_CACHE_HOME": str(folder), "VLLM_CACHE_ROOT": envs.VLLM_CACHE_ROOT}
    return ONE_PROCESS | caches


def with_noise(model):
    """A new model's norms are 1 and its biases 0, which would hide one that is lost."""
    file, noise = Path(model, "model.safetensors"), torch.Generator().manual_seed(0)
    tensors = {
        name: tensor + 0.2 * torch.randn(tensor.shape, generator=noise) * (tensor.ndim == 1)
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file, metadata={"format": "pt"})
    return model


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    run_module("tests.support.old_faults", folder, ",".join(MODELS))
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_a_fault_that_is_put_back_stops_the_start_and_names_its_layer(starts, name):
    refusal = starts[name]["unmended"]["refusal"]
    layer = 1 if name in ("gemma-4", "lfm-2") else 0
    assert "vLLM would answer wrongly" in refusal
    assert f"the first layer that differs is model.layers.{layer}.self_attn." in refusal
    assert ("with a LoRA" if name == "gemma-4" else "with the base model") in refusal


def test_without_their_faults_those_models_are_exact(starts):
    mended = {name: start["mended"] for name, start in starts.items()}
    assert mended.pop("phi-3")["refusal"].endswith("use --max-model-len 4096")
    for start in mended.values():
        assert {"the base model", "a LoRA", "DoRA", "a soft prompt"} <= {*start["compared"]}
    assert {name: start["remedy"] for name, start in mended.items() if start["remedy"]} == {
        "qwen-3": "runs Transformers' layers",
        "llama": "ignores sliding_window in its config",
    }


@pytest.mark.wide
def test_a_remedy_reaches_the_real_model_and_is_found_only_once(tmp_path):
    model = save_tiny_model("llama", tmp_path / "model", sliding_window=8, logit_scale=0.5)
    zoo = Zoo(with_noise(model), tmp_path)
    zoo.add_lora("wide")
    zoo.add_prompt("soft", 7)
    first, second = tmp_path / "first", tmp_path / "second"
    # The second start has the verdict only from its machine, and the third only from its store.
    for home, store, proves in ((first, "a", True), (first, "b", False), (second, "a", False)):
        with Server([*zoo.flags(), *FLAGS, "--store", tmp_path / store], new_home(home)) as server:
            assert (PROVING in server.log) == proves
            assert "vLLM ignores logit_scale, sliding_window in its config" in server.log
            assert server.http.get("/v1/models").json()["data"][0]["is_proved"]
            assert_parity(server, zoo, ["base", "wide", "soft"], echo=True, max_tokens=1)


@pytest.mark.wide
def test_a_bias_that_vllm_would_drop_is_used_or_named(tmp_path):
    model = save_tiny_model("qwen3", tmp_path / "model", attention_bias=True)
    zoo = Zoo(with_noise(model), tmp_path)
    zoo.add_lora("wide")
    tensors = load_file(file := Path(model, "model.safetensors"))
    save_file(tensors | {"model.layers.0.mlp.up_proj.bias": torch.ones(192)}, file)
    pinned = ["--model-impl", "vllm", "--allow-unproved-model", "--port", 0]
    said = run_cli("serve", model, *FLAGS, *pinned, env=ONE_PROCESS).stderr
    assert "has no place for 'model.layers.0.self_attn.o_proj.bias'" in said.splitlines()[-1]
    with Server([*zoo.flags(), *FLAGS], ONE_PROCESS) as server:
        assert "files hold 'model.layers.0.mlp.up_proj.bias', which vLLM does not" in server.log
        assert_parity(server, zoo, ["base", "wide"])


@pytest.mark.wide
def test_a_model_that_transformers_lacks_needs_the_flag(tiny_llama, tmp_path):
    """vLLM runs this model on Llama's layers."""
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"architectures": ["IQuestCoderForCausalLM"]})
    )
    said = run_cli("serve", model, *FLAGS, "--port", 0, env=ONE_PROCESS).stderr
    assert "has no IQuestCoderForCausalLM" in said and said.endswith("--allow-unproved-model\n")
    with Server([model, *FLAGS, "--allow-unproved-model"], ONE_PROCESS) as server:
        card = server.http.get("/v1/models").json()["data"][0]
        assert not card["is_proved"] and "IQuestCoder" in card["not_compared"][0]
        assert "served unproved" in server.log


@pytest.mark.wide
def test_nemotron_h_takes_every_adapter_that_reads_its_weights(tmp_path):
    layers = {"layers_block_type": ["mamba", "mlp", "attention"], "num_hidden_layers": 3}
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 32}
    model = save_tiny_model("nemotron_h", tmp_path / "model", chunk_size=64, **layers, **mamba)
    assert "backbone.embeddings.weight" in load_file(Path(model, "model.safetensors"))
    zoo, inner = Zoo(with_noise(model), tmp_path), ["in_proj", "q_proj", "up_proj"]
    zoo.add("dora", peft.LoraConfig(r=4, target_modules=inner, use_dora=True))
    zoo.add("pissa", peft.LoraConfig(r=4, target_modules=inner, init_lora_weights="pissa"))
    zoo.add("ends", peft.LoraConfig(r=4, target_modules=["embeddings", "lm_head"]))
    zoo.add("whole", peft.LoraConfig(r=4, target_modules=inner, modules_to_save=["embeddings"]))
    with Server([*zoo.flags(), *FLAGS], ONE_PROCESS) as server:
        assert_parity(server, zoo, ["base", *zoo.loras])
        # It fills blocks of the prefix cache, and the second time it starts from their states.
        prompt = random_tokens("long", CONTEXT - 20)
        for _ in range(2):
            choice = server.complete("dora", prompt)["choices"][0]
            assert gap_to_peft(zoo, "dora", prompt, choice) <= TOLERANCES["float32"]
        assert server.metric("vllm:prefix_cache_hits_total")


@pytest.mark.wide
def test_check_compares_each_kind_with_peft_on_a_model_without_vllms_lora(tmp_path):
    model = save_tiny_model("gptj", tmp_path, num_attention_heads=2, rotary_dim=16)
    result = run_cli("check", "--model", model, "--dtype", "float32", env=ONE_PROCESS)
    assert result.returncode == 0, result.stderr
    for what in ("the base model", "a LoRA", "DoRA", "a soft prompt", "a prefix"):
        assert f"As in PEFT: {what}\n" in result.stdout
    assert result.stdout.endswith("It can be served.\n")


@pytest.mark.wide
def test_a_seeded_sample_of_the_sweep_ends_as_the_table_says(tmp_path):
    shipped = table.shipped()
    wide = [name for name, cases in serving_a_lora(shipped).items() if cases[0].switches]
    sample = random.Random(int(os.getenv("SWEEP_SEED", "0"))).sample(wide, 2)
    run_module("sweep", "--table", tmp_path / "table.json", *sample)
    found = msgspec.json.decode((tmp_path / "table.json").read_bytes(), type=table.Table)

    def outcomes(cases):
        # Another CPU has other kernels for 16 bits, of which the table says nothing.
        cases = [c for c in cases if c.dtype == "float32" or found.machine == shipped.machine]
        return [(c.dtype, c.turned, c.verdict.outcome, c.verdict.remedy, c.switches) for c in cases]

    for name in sample:
        assert all(c.verdict.outcome != "wrong" for c in found.cases[name] if c.dtype != "float32")
        assert outcomes(found.cases[name]) == outcomes(shipped.cases[name])


@pytest.mark.wide
def test_the_proof_runs_on_the_newest_releases_gpu_runner(tiny_llama):
    env = rig_environment(VERSIONS[-1], proves=True) | ONE_PROCESS
    flags = ["--dtype", "float32", "--enforce-eager"]
    result = run_cli("check", "--model", tiny_llama, *flags, env=env)
    assert result.stdout.endswith("It can be served.\n"), result.stdout + result.stderr
    # The image has no PEFT.
    assert "As in Transformers: a prefix" in result.stdout
