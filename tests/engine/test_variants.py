"""The core cases on other architectures, dtypes, runners and engine options."""

from functools import partial

import pytest

from tests.support.activated import (
    INVOCATION,
    activated_zoo,
    ask,
    assert_activation,
    serve_activated,
)
from tests.support.connector import own_connector
from tests.support.decisions import assert_decisions_use_own_templates, save_deciding_model
from tests.support.hostile import hostile_adapters
from tests.support.isolation import (
    assert_logprobs_are_ones_own,
    assert_overflows_fail_alone,
    assert_seeds_hold,
)
from tests.support.models import ARCHITECTURES, save_tiny_model
from tests.support.parity import assert_core_cases, assert_parity, every_model, random_tokens
from tests.support.scoring import assert_scoring, score
from tests.support.server import CAN_PAUSE, ONE_PROCESS, Server, wait_until
from tests.support.tensors import assert_activations
from tests.support.zoo import NGRAM, TIGHT_FLAGS, Zoo, standard_zoo

pytestmark = pytest.mark.slow
FLOAT32 = [*TIGHT_FLAGS, "--dtype", "float32"]


# The fast lane has Llama and Gemma 2.
OTHERS = [name for name in ARCHITECTURES if name not in ("llama", "gemma2")]


@pytest.mark.wide
@pytest.mark.parametrize("architecture", OTHERS)
def test_architecture(architecture, tmp_path):
    save = (
        save_deciding_model if architecture == "qwen3" else partial(save_tiny_model, architecture)
    )
    model = save(tmp_path / architecture)
    zoo = standard_zoo(model, tmp_path, lora=architecture not in ("gpt2", "bloom"))
    with Server([*zoo.flags(), *FLOAT32, "--enforce-eager"], ONE_PROCESS) as server:
        assert_core_cases(server, zoo)
        assert_activations(server, zoo, ["base", "prefix", "table+long" if zoo.loras else "long"])
        if architecture == "qwen3":
            assert_decisions_use_own_templates(server, zoo)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.wide)])
def test_dtype(llama_zoo, dtype):
    with Server([*llama_zoo.flags(), *TIGHT_FLAGS, "--dtype", dtype], ONE_PROCESS) as server:
        assert_core_cases(server, llama_zoo, dtype)
        assert_activation(server, llama_zoo, dtype)


def test_compiled(tiny_llama, tmp_path):
    # On a CPU, vLLM compiles only a model without LoRA.
    zoo = standard_zoo(tiny_llama, tmp_path, lora=False)
    flags = [*zoo.flags(), *FLOAT32, "--no-enable-lora", "--log-level", "INFO"]
    with Server(flags, ONE_PROCESS) as server:
        assert_core_cases(server, zoo)
        assert_activations(server, zoo, ["base", "long"])
        assert_parity(server, zoo, ["base", "long"], seed="after")
        assert "torch.compile" in server.log or "for the compilation" in server.log


@pytest.mark.wide
def test_beside_another_kv_connector(llama_zoo):
    flags = own_connector("IdleConnector", "salt")
    with Server([*llama_zoo.flags(), *FLOAT32, *flags], ONE_PROCESS) as server:
        assert_core_cases(server, llama_zoo)
        assert_activation(server, llama_zoo, shares=False)
        assert_scoring(server, llama_zoo, ["base", "prefix"])


@pytest.mark.wide
def test_a_kv_connector_sees_every_layer(tiny_llama):
    flags = own_connector("LayerwiseConnector", "salt")
    with Server(
        [tiny_llama, "--served-model-name", "base", *FLOAT32, *flags], ONE_PROCESS
    ) as server:
        before = len(server.log)
        server.complete("base", [5, 6, 7])
        assert all(f"could save model.layers.{at}." in server.log[before:] for at in range(2))


def test_a_step_that_has_only_known_rows_of_a_soft_prompt(tiny_llama, tmp_path):
    zoo = Zoo(tiny_llama, tmp_path)
    zoo.add_prompt("one-step", int(FLOAT32[FLOAT32.index("--max-num-batched-tokens") + 1]))
    with Server([*zoo.flags(), *FLOAT32, "--no-enable-prefix-caching"], ONE_PROCESS) as server:
        for seed in range(2):
            assert_parity(server, zoo, ["one-step"], seed=seed)


def test_ngram_speculation(llama_zoo):
    with Server([*llama_zoo.flags(), *FLOAT32, *NGRAM], ONE_PROCESS | CAN_PAUSE) as server:
        assert_core_cases(server, llama_zoo)
        assert_parity(server, llama_zoo, every_model(llama_zoo), seed=2, max_tokens=60)
        wait_until(lambda: server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0)
        assert_activation(server, llama_zoo)
        zoo, repeating = serve_activated(server, llama_zoo), [20, 21, 22] * 9 + INVOCATION
        for model in zoo.loras:
            ask(server, zoo, model, repeating, max_tokens=60)
        assert_scoring(server, llama_zoo, ["ends", "prefix"])
        assert_seeds_hold(server)
        assert_logprobs_are_ones_own(server)
        # Greedy requests with drafts, beside one that samples from its best tokens.
        with server.stream("base", [5, 6], temperature=1.5, top_k=5, max_tokens=400):
            assert_parity(server, llama_zoo, ["base", "long"] * 4, seed=3, max_tokens=60)


def test_a_sliding_window_keeps_the_end_of_a_shared_context(tmp_path):
    zoo = activated_zoo(save_tiny_model("mistral", tmp_path / "mistral"), tmp_path)
    with Server([*zoo.flags(), *FLOAT32], ONE_PROCESS) as server:
        context = random_tokens("scored", 140)
        prompts = [context + random_tokens(answer, 60) for answer in range(2)]
        assert [score(server, zoo, "base", prompt, 140) for prompt in prompts] == [0, 128]
        prompt = [*random_tokens("guarded", 140), *INVOCATION, *random_tokens("question", 60)]
        assert [ask(server, zoo, model, prompt) for model in ("guard", "judge")] == [0, 128]


@pytest.mark.wide
def test_an_overflow_with_a_sliding_window_and_speculation(tmp_path):
    model = save_tiny_model("mistral", tmp_path / "mistral")
    zoo, hostile = standard_zoo(model, tmp_path), hostile_adapters(model, tmp_path)
    flags = [*zoo.flags(), *FLOAT32, *NGRAM, "--num-gpu-blocks-override", "20"]
    with Server(flags, ONE_PROCESS) as server:
        assert_overflows_fail_alone(server, zoo, hostile)
