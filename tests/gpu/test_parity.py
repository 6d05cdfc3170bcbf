"""The core cases on a GPU, with CUDA graphs and without."""

from importlib.util import find_spec

import pytest

from tests.support.activated import assert_activation
from tests.support.isolation import assert_overflows_fail_alone
from tests.support.parity import assert_core_cases, assert_preemption
from tests.support.pooled import assert_vectors
from tests.support.saved import assert_saved_parts, saved_zoo
from tests.support.scoring import assert_scoring
from tests.support.server import Server
from tests.support.zoo import TIGHT_FLAGS, standard_zoo

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM"),
]


@pytest.mark.parametrize("mode", ["--no-enforce-eager", "--enforce-eager"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_core_cases_and_preemption(tiny_llama, tmp_path, dtype, mode):
    # vLLM's GPU kernels for LoRA take 16 bits only.
    zoo = standard_zoo(tiny_llama, tmp_path, lora=dtype != "float32")
    flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", dtype, mode, "--block-size", "32"]
    flags += ["--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.1"]
    with Server([*flags, "--num-gpu-blocks-override", "20"]) as server:
        assert_core_cases(server, zoo, dtype)
        assert_preemption(server, zoo, dtype)
        assert_vectors(server, zoo, dtype)
        assert_scoring(server, zoo, ["prefix", "long", *["ends"] * bool(zoo.loras)], dtype)
        if zoo.loras:
            assert_activation(server, zoo, dtype)


def test_requests_do_not_harm_each_other(llama_zoo, hostile):
    flags = [*llama_zoo.flags(), *TIGHT_FLAGS, "--dtype", "bfloat16", "--block-size", "32"]
    flags += ["--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.1"]
    with Server([*flags, "--num-gpu-blocks-override", "20"]) as server:
        assert_overflows_fail_alone(server, llama_zoo, hostile, dtype="bfloat16")


@pytest.mark.parametrize("mode", ["--no-enforce-eager", "--enforce-eager"])
def test_added_tokens_heads_and_scales(tiny_llama, tmp_path, mode):
    zoo = saved_zoo(tiny_llama, tmp_path)
    flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", "float16", mode]
    with Server([*flags, "--gpu-memory-utilization", "0.1"]) as server:
        assert_saved_parts(server, zoo, "float16")
