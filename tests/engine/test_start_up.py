"""What stops the server from starting, and what it says."""

import socket

import pytest

from tests.support.models import save_tiny_model
from tests.support.server import ONE_PROCESS, SMALL_CACHE, run_cli
from tests.support.zoo import Zoo


def refusal(*flags):
    result = run_cli("serve", *flags, *SMALL_CACHE, env=ONE_PROCESS)
    assert result.returncode == 1
    assert "Serving at" not in result.stdout
    assert "Traceback" not in result.stderr
    return result.stderr.rpartition("adapter-server: ")[2]


@pytest.mark.slow
def test_the_self_check_stops_a_server_whose_overlay_is_broken(tiny_llama):
    broken = ["--worker-cls", "tests.support.workers.MisplacingWorker"]
    assert "self-check failed" in refusal(tiny_llama, "--port", 0, "--dtype", "bfloat16", *broken)


@pytest.mark.slow
def test_the_self_check_stops_a_server_whose_prefixes_are_broken(tiny_llama):
    broken = ["--worker-cls", "tests.support.workers.SwappingWorker", "--enable-prefix-adapters"]
    assert "failed: a prefix" in refusal(tiny_llama, "--port", 0, "--dtype", "bfloat16", *broken)


def test_a_soft_prompt_longer_than_a_slot(llama_zoo):
    assert refusal(*llama_zoo.flags(), "--max-prompt-adapter-token", 64) == (
        "adapter 'long' is refused: it has 100 virtual tokens but slots hold 64; restart with "
        "--max-prompt-adapter-tokens 100\n"
    )


def test_a_port_in_use(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in refusal(tiny_llama, "--port", taken.getsockname()[1])


@pytest.mark.slow
def test_a_lora_on_a_model_that_vllm_cannot_adapt(tmp_path):
    zoo = Zoo(save_tiny_model("bloom", tmp_path / "bloom"), tmp_path)
    zoo.add_lora("fused")
    assert "no LoRA support for BloomForCausalLM; merge it" in refusal(*zoo.flags())
