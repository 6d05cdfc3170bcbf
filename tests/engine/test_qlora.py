"""Adapters on bitsandbytes weights through vLLM's plugin, against PEFT on the same weights."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import peft
import pytest
import torch

from tests.support.models import save_tiny_model
from tests.support.parity import TOLERANCES, concurrently, random_tokens
from tests.support.qlora import BITSANDBYTES, NF4, quantise_and_adapt
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.server import ONE_PROCESS, Server, run_cli
from tests.support.vision import save_vision_model
from tests.support.zoo import TIGHT_FLAGS, Zoo

pytestmark = pytest.mark.slow
PROMPTS = [random_tokens(length, length) for length in (9, 100)]
# The plugin rounds each quantised layer's input and output to bfloat16, whatever the dtype.
TOLERANCE = TOLERANCES["bfloat16"]
ENV = ONE_PROCESS | BITSANDBYTES
# As Unsloth's lists: a whole block, and single layers, which vLLM fuses under another name.
SKIPPED = ["lm_head", "model.layers.1.mlp", *(f"model.layers.0.self_attn.{x}_proj" for x in "qkv")]


def serving(model, zoo, *flags):
    return Server([model, *zoo.flags()[1:], *TIGHT_FLAGS, *flags], ENV)


def gaps(server, zoo, answers):
    """For each model, all in one crowd: each token's gap to PEFT on the quantised weights."""

    def gap(model, at):
        prompt = PROMPTS[at]
        ids = {"return_token_ids": False, "return_tokens_as_token_ids": True}
        reply = server.complete(model, prompt, echo=True, max_tokens=1, **ids)
        scores = reply["choices"][0]["logprobs"]
        served = torch.tensor(scores["token_logprobs"][1:])
        tokens = [*prompt[1:], int(scores["tokens"][-1].removeprefix("token_id:"))]
        references = (answers[model][at], answers["base"][at], zoo.logprobs(model, prompt))
        return torch.stack(
            [(served - rows[range(len(tokens)), tokens]).abs() for rows in references]
        )

    cases = [(model, at) for model in answers for at in range(len(PROMPTS))]
    found = iter(concurrently(gap, cases))
    return {model: torch.cat([next(found) for _ in PROMPTS], 1) for model in answers}


def assert_answers_as_peft(server, zoo, answers):
    assert server.http.get("/v1/models").json()["data"][0]["quantization"] == "bitsandbytes"
    for model, (to_peft, to_base, to_unquantised) in gaps(server, zoo, answers).items():
        print(f"{model}: {to_peft.max():.2g}, and {to_unquantised.max():.2g} from 16-bit weights")
        assert to_peft.max() <= TOLERANCE, model
        # The tolerance would prove nothing if these came as near.
        assert to_unquantised.max() > 2 * TOLERANCE, model
        assert model == "base" or to_base.max() > 2 * TOLERANCE, model


@contextmanager
def beside_overflows(server, zoo):
    """A few requests whose activations overflow run meanwhile, and each fails alone."""
    config = peft.LoraConfig(target_modules="all-linear")
    server.add("hot", Zoo(zoo.model, zoo.folder).add("hot", config, noise=1e3))
    body = {"model": "hot", "prompt": PROMPTS[0], "max_tokens": 2}
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(8)]
        yield
    assert all("overflow" in reply.result().json()["error"]["message"] for reply in replies)


def assert_dora_is_refused(server, zoo, remedy):
    reply = server.upload("dora", zoo.folder / "dora")
    assert reply.status_code == 400
    assert "which is quantised" in reply.text and remedy in reply.text


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.wide)])
def test_a_checkpoint_in_four_bits(tiny_llama, tmp_path, dtype):
    settings = NF4 | {"llm_int8_skip_modules": SKIPPED}
    zoo, answers = quantise_and_adapt(tiny_llama, tmp_path, settings, PROMPTS)
    with serving(tmp_path / "model", zoo, "--dtype", dtype) as server:
        with beside_overflows(server, zoo) if dtype == "float16" else nullcontext():
            assert_answers_as_peft(server, zoo, answers)
        assert_dora_is_refused(server, zoo, "unquantised safetensors")
        assert "compared without the quantised weights" in server.log
        assert "direct pass off (it takes no quantised layers)" in server.log
        assert "does not use" not in server.log


@pytest.mark.wide
def test_on_the_rig_of_the_newest_vllm(tiny_llama, tmp_path):
    """That is a GPU's model runner."""
    settings = NF4 | {"llm_int8_skip_modules": SKIPPED}
    zoo, answers = quantise_and_adapt(tiny_llama, tmp_path, settings, PROMPTS)
    env = ENV | rig_environment(VERSIONS[-1])
    env["PYTHONPATH"] += os.pathsep + BITSANDBYTES["PYTHONPATH"]
    flags = [*zoo.flags()[1:], *TIGHT_FLAGS, "--dtype", "float16", "--enforce-eager"]
    with Server([tmp_path / "model", *flags], env) as server:
        assert_answers_as_peft(server, zoo, answers)


@pytest.mark.wide
def test_weights_that_are_quantised_as_they_load(tiny_llama, tmp_path):
    zoo, answers = quantise_and_adapt(tiny_llama, tmp_path, NF4, PROMPTS)
    flags = ["--dtype", "float16", "--store", tmp_path / "store"]
    with serving(tiny_llama, zoo, *flags) as server:
        server.add("stored-dora", zoo.folder / "dora")
    with serving(tiny_llama, zoo, *flags, "--quantization", "bitsandbytes") as server:
        assert_answers_as_peft(server, zoo, answers)
        assert_dora_is_refused(server, zoo, "without --quantization")
        reply = server.http.post("/v1/completions", json={"model": "stored-dora", "prompt": "a"})
        assert reply.is_client_error and "computed from base weights" in reply.text


@pytest.mark.wide
def test_a_model_with_images_whose_layers_vllm_names_otherwise(tmp_path):
    model = save_vision_model("qwen2_5_vl", tmp_path / "plain")
    skipped = ["lm_head", "model.visual", "model.language_model.layers.1.mlp"]
    settings = NF4 | {"llm_int8_skip_modules": skipped}
    zoo, answers = quantise_and_adapt(model, tmp_path, settings, PROMPTS)
    with serving(tmp_path / "model", zoo, "--dtype", "float16") as server:
        assert_answers_as_peft(server, zoo, answers)


@pytest.mark.wide
def test_a_checkpoint_in_eight_bits(tiny_llama, tmp_path):
    """Its layers round their inputs too, which takes even the base model away from Transformers."""
    zoo, answers = quantise_and_adapt(tiny_llama, tmp_path, {"load_in_8bit": True}, PROMPTS)
    with serving(tmp_path / "model", zoo, "--dtype", "float16") as server:
        with beside_overflows(server, zoo):
            means = {model: found.mean(1) for model, found in gaps(server, zoo, answers).items()}
        assert_dora_is_refused(server, zoo, "unquantised safetensors")
    print(means)
    of_base = means.pop("base")[0]
    for model, (to_peft, to_base, _) in means.items():
        assert to_peft <= min(2 * of_base, to_base / 10), model


@pytest.mark.wide
@pytest.mark.parametrize(
    ("skipped", "flags", "words"),
    [
        (["model.layers.1.mlp.up_proj"], [], "'model.layers.1.mlp.up_proj.weight' unquantised"),
        ([], ["--dtype", "float32"], "use --dtype bfloat16"),
        ([], ["--tensor-parallel-size", "2"], "cannot split"),
    ],
)
def test_what_the_plugin_would_get_wrong_is_refused(tiny_llama, tmp_path, skipped, flags, words):
    settings = NF4 | {"llm_int8_skip_modules": ["lm_head", *skipped]}
    quantise_and_adapt(tiny_llama, tmp_path, settings, [])
    said = run_cli("serve", tmp_path / "model", "--port", 0, *flags, env=ENV).stderr
    assert words in said and "Traceback" not in said


@pytest.mark.wide
def test_experts_are_refused_on_a_cpu(tmp_path):
    model = save_tiny_model("qwen3_moe", tmp_path)
    said = run_cli("serve", model, "--quantization", "bitsandbytes", "--port", 0, env=ENV).stderr
    assert "has experts" in said and "Traceback" not in said
