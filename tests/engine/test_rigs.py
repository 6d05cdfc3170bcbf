"""The V2 runner and vLLM's GPU kernels for LoRA, on the oldest and the newest release."""

from contextlib import contextmanager

import pytest
from vllm.platforms import current_platform

from tests.support.activated import assert_activation
from tests.support.decisions import assert_decisions_use_own_templates, save_deciding_model
from tests.support.isolation import (
    assert_logprobs_are_ones_own,
    assert_overflows_fail_alone,
    assert_seeds_hold,
)
from tests.support.parity import assert_core_cases, assert_parity, assert_preemption, every_model
from tests.support.pooled import assert_vectors
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.saved import assert_own_tokenizer, assert_saved_parts
from tests.support.scoring import assert_scoring
from tests.support.server import CAN_PAUSE, ONE_PROCESS, Server, run_cli
from tests.support.tensors import assert_activations, assert_rows_in
from tests.support.zoo import NGRAM, TIGHT_FLAGS, Zoo

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build"),
]
ON_BOTH = pytest.mark.parametrize(
    "version", [pytest.param(VERSIONS[0], marks=pytest.mark.wide), VERSIONS[1]]
)


@pytest.fixture
def rig(tmp_path):
    @contextmanager
    def rig(version, zoo, *flags, dtype="float32"):
        flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", dtype, "--enforce-eager", *flags]
        flags += ["--worker-cls", "tests.support.workers.RigWorker"]
        env = rig_environment(version, gpu_lora=dtype == "float16") | ONE_PROCESS | CAN_PAUSE
        with Server(flags, env | {"MAPPINGS": str(tmp_path / "mappings")}) as server:
            assert server.http.get("/version").json()["version"].startswith(version)
            yield server

    return rig


@ON_BOTH
def test_v2_runner(rig, llama_zoo, hostile, version):
    with rig(version, llama_zoo, "--num-gpu-blocks-override", 20, "--enable-scale-out") as server:
        assert_core_cases(server, llama_zoo)
        assert_activations(server, llama_zoo, ["wide+prefix", "table"])
        assert_rows_in(server, llama_zoo, ["ends", "table", "short"])
        assert_vectors(server, llama_zoo)
        assert_activation(server, llama_zoo)
        assert_scoring(server, llama_zoo, ["ends", "prefix", "short"])
        assert_preemption(server, llama_zoo)
        assert_overflows_fail_alone(server, llama_zoo, hostile, rounds=1)
        assert_seeds_hold(server, max_tokens=4)
        scored = {"max_tokens": 1, "prompt_logprob_token_ids": [[1, 2]] * 3}
        body = {"token_ids": [5, 6, 7, 8], "sampling_params": scored}
        assert server.post("/inference/v1/generate", **body)["choices"]
        assert_logprobs_are_ones_own(server)


@ON_BOTH
def test_the_gpu_kernels_for_lora(rig, llama_zoo, tmp_path, version):
    flags = ["--max-lora-rank", 32, "--no-enable-scaled-adapters"]
    with rig(version, llama_zoo, *flags, dtype="float16") as server:
        models = every_model(llama_zoo)
        assert_parity(server, llama_zoo, models, dtype="float16", echo=True, max_tokens=2)
        server.complete("base", [5], max_tokens=1)
        mappings = (tmp_path / "mappings").read_text()
        # Each mapping would wait for the GPU, and batches of these shapes have none.
        assert_parity(server, llama_zoo, ["base", "short", "base"], dtype="float16", max_tokens=2)
        assert (tmp_path / "mappings").read_text() == mappings
        assert_parity(server, llama_zoo, ["qv", "base"], dtype="float16", seed=1, max_tokens=2)
        assert_activation(server, llama_zoo, "float16")


@ON_BOTH
def test_what_trainers_save_on_the_gpu_kernels(rig, parts_zoo, tmp_path, version):
    with rig(version, parts_zoo, "--max-lora-rank", 8, "--max-loras", 4, dtype="float16") as server:
        assert_saved_parts(server, parts_zoo, "float16", brief=True)
        assert_own_tokenizer(server, parts_zoo, tmp_path)


def test_adapters_own_templates_on_the_newest_release(rig, tmp_path):
    zoo = Zoo(save_deciding_model(tmp_path / "qwen3"), tmp_path)
    with rig(VERSIONS[-1], zoo, "--enable-lora", *NGRAM) as server:
        assert_decisions_use_own_templates(server, zoo)


def test_a_checkpointed_start_is_refused(tiny_llama):
    flags = ["--enable-sleep-mode", "--checkpoint-prepare-on-startup"]
    env = rig_environment(VERSIONS[-1]) | ONE_PROCESS | CAN_PAUSE
    result = run_cli("serve", tiny_llama, *flags, env=env)
    assert "--checkpoint-prepare-on-startup is not supported" in result.stderr
