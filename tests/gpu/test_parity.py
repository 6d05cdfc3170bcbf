"""The core cases on a GPU, with CUDA graphs and without."""

from importlib.util import find_spec

import pytest

from tests.support.parity import assert_core_cases, assert_parity
from tests.support.server import Server, wait_until
from tests.support.zoo import TIGHT_FLAGS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM"),
]


@pytest.mark.parametrize("mode", ["--no-enforce-eager", "--enforce-eager"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_core_cases_and_preemption(llama_zoo, dtype, mode):
    flags = [*llama_zoo.flags(), *TIGHT_FLAGS, "--dtype", dtype, mode]
    flags += ["--gpu-memory-utilization", "0.1", "--block-size", "32"]
    with Server([*flags, "--num-gpu-blocks-override", "20"]) as server:
        assert_core_cases(server, llama_zoo, dtype)
        models = ["long", "twin-a", "wide+long", "twin-b", "base", "qv+twin-a", "p-tuned", "long"]
        assert_parity(server, llama_zoo, models, dtype=dtype, seed="preempt", max_tokens=150)
        wait_until(lambda: server.metric("vllm:num_preemptions_total") > 0)
