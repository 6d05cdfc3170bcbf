"""The start-up proof on a GPU, for which the table vouches for nothing."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.server import ROOT, SMALL_CACHE, Server, environment

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM"),
]
SMALL = ["--gpu-memory-utilization", "0.1"]


def test_the_first_start_proves_the_model_and_the_second_does_not(tiny_llama, tmp_path):
    flags = [tiny_llama, "--dtype", "bfloat16", "--enable-prefix-adapters", *SMALL, *SMALL_CACHE]
    for proves in (True, False):
        with Server(flags, {"XDG_CACHE_HOME": str(tmp_path)}) as server:
            assert ("Comparing a miniature" in server.log) == proves
            assert server.http.get("/v1/models").json()["data"][0]["is_proved"]


@pytest.mark.parametrize("name", ["gemma-4", "qwen-3", "phi-3", "llama"])
def test_a_fault_that_is_put_back_stops_the_start(tmp_path, name):
    """The faults of LFM2 and DeepSeek lie in a CPU's kernel."""
    command = [sys.executable, "-m", "tests.support.old_faults", tmp_path, name, *SMALL]
    subprocess.run([*command, "--enforce-eager"], cwd=ROOT, env=environment(), check=True)
    start = json.loads((tmp_path / "found.json").read_text())[name]
    assert "the first layer that differs is model.layers." in start["unmended"]["refusal"]
    assert name == "phi-3" or "a LoRA" in start["mended"]["compared"]
