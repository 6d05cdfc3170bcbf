"""`--cpu-kernels`, and the direct pass on the newest vLLM, on real engines."""

import re

import pytest
from vllm.platforms import current_platform

from adapter_server.bridge.worker.cpu.packing import why_no_packing
from tests.support.models import save_tiny_model
from tests.support.parity import assert_core_cases, assert_parity
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.server import ONE_PROCESS, Server
from tests.support.zoo import TIGHT_FLAGS, standard_zoo

pytestmark = [
    pytest.mark.slow,
    pytest.mark.wide,
    pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build"),
]


def lines_on_kernels(server):
    return re.findall(r"INFO CPU kernels: (.*)", server.log)


@pytest.mark.parametrize("kernels", ["lora", "off"])
def test_fewer_kernels_answer_alike(llama_zoo, kernels):
    flags = [*llama_zoo.flags(), *TIGHT_FLAGS, "--dtype", "float32", "--cpu-kernels", kernels]
    with Server(flags, ONE_PROCESS) as server:
        off = f"off (--cpu-kernels {kernels})"
        lora = "on" if kernels == "lora" else off
        line = f"LoRA kernel {lora}; packed weights {off}; direct pass {off}"
        assert lines_on_kernels(server) == [line]
        assert_core_cases(server, llama_zoo)


@pytest.mark.skipif(bool(why_no_packing()), reason="needs our CPU kernels")
def test_the_direct_pass_on_the_newest_release(tmp_path):
    zoo = standard_zoo(save_tiny_model("qwen3", tmp_path / "model"), tmp_path, prefixes=False)
    flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", "float32"]
    with Server(flags, rig_environment(VERSIONS[-1]) | ONE_PROCESS) as server:
        assert lines_on_kernels(server) == ["LoRA kernel on; packed weights on; direct pass on"]
        # The second round reuses the soft prompts' rows.
        for seed in range(2):
            assert_parity(server, zoo, ["wide", "base", "qv+short", "twin-a"], seed=seed)
