"""What stops the server from starting, and what it says."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from adapter_commons.errors import StartupError
from adapter_server import LLM
from adapter_server.bridge.frontend.startup.self_check import self_check
from adapter_server.proof import memory
from tests.support.assumed_proof import as_proved
from tests.support.models import CONTEXT, save_tiny_model
from tests.support.parity import assert_parity
from tests.support.server import (
    ASSUMED_PROOF,
    ONE_PROCESS,
    SMALL_CACHE,
    Server,
    environment,
    run_cli,
)
from tests.support.zoo import Zoo

pytestmark = pytest.mark.slow
BROKEN = "tests.support.workers.BrokenWorker"


def refusal(*flags, env=None, cold=False):
    result = run_cli("serve", *flags, *SMALL_CACHE, env=ONE_PROCESS | (env or {}), cold=cold)
    assert result.returncode == 1
    assert "Serving at" not in result.stdout
    assert "Traceback" not in result.stderr
    return result.stderr.rpartition("adapter-server: ")[2]


def test_the_self_check_stops_a_broken_server(tiny_llama):
    flags = [tiny_llama, "--port", 0, "--dtype", "bfloat16", "--worker-cls", BROKEN]
    assert "self-check failed: a soft prompt" in refusal(
        *flags, env={"FAULT": "soft_prompt", **ASSUMED_PROOF}, cold=True
    )


def test_the_self_check_finds_a_fault_in_each_kind(tiny_llama, monkeypatch):
    monkeypatch.setattr(memory, "recall", as_proved)
    kinds = {"enable_prefix_adapters": True, "max_extra_tokens": 1}
    found = {
        "leak": "a LoRA would be answered wrongly .the layer",
        "lora": "a LoRA on the embedding would",
        "head": "a LoRA on the head would",
        "embedding": "an embedding table would",
        "scales": "a LoRA with biases would",
        "token_rows": "rows of the head would",
        "classifier": "a classifier would",
        "swap": "a prefix made of real tokens would",
    }
    settings = {"dtype": "float16", "kv_cache_memory_bytes": "128M", "worker_cls": BROKEN}
    with LLM(tiny_llama, **kinds, **settings) as llm:
        workers, limits = llm._running.workers, llm._running.limits
        for fault, words in found.items():
            llm._call(workers.engine.collective_rpc("break_only", args=(fault,)))
            with pytest.raises(StartupError, match=words):
                running = llm._running
                llm._call(self_check(workers, running.base, limits, running.client.vocabularies))
            print(f"the fault {fault!r} was found")


def test_a_soft_prompt_longer_than_a_slot(llama_zoo):
    assert refusal(*llama_zoo.flags(), "--max-prompt-adapter-token", 64) == (
        "adapter 'long' is refused: it has 100 virtual tokens but slots hold 64; restart with "
        "--max-prompt-adapter-tokens 100\n"
    )


def test_a_port_in_use(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in refusal(tiny_llama, "--port", taken.getsockname()[1])


@pytest.mark.wide
def test_an_odd_width_runs(tmp_path):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = save_tiny_model("llama", tmp_path, hidden_size=75, **heads)
    result = run_cli("check", "--model", model, "--dtype", "bfloat16", env=ONE_PROCESS)
    assert result.stdout.endswith("It can be served.\n"), result.stdout
    assert "Traceback" not in result.stderr


@pytest.mark.wide
def test_a_context_beyond_the_rotary_angles_is_refused(tiny_llama):
    flags = [tiny_llama, "--port", 0, "--max-model-len", 2 * CONTEXT]
    said = refusal(*flags, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"})
    assert f"restart with --max-model-len {CONTEXT}" in said


@pytest.mark.wide
def test_a_rotary_embedding_that_the_direct_pass_lacks(tmp_path):
    factors = {"short_factor": [1.5] * 32, "long_factor": [1.5] * 32, "rope_theta": 10000.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": CONTEXT, **factors}
    zoo = Zoo(save_tiny_model("llama", tmp_path / "model", rope_parameters=rope), tmp_path)
    zoo.add_lora("wide")
    with Server([*zoo.flags(), "--dtype", "float32", *SMALL_CACHE], ONE_PROCESS) as server:
        assert_parity(server, zoo, ["base", "wide"])


@pytest.mark.wide
def test_a_hybrid_model_passes_the_self_check(tmp_path):
    """vLLM gives its convolution a LoRA wrapper, but never calls that."""
    layers = {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128}
    model = save_tiny_model("lfm2", tmp_path, num_attention_heads=2, **layers)
    with Server([model, "--served-model-name", "base", *SMALL_CACHE], ONE_PROCESS) as server:
        assert server.http.get("/v1/slots").json()["data"][0]["kind"] == "lora"


def test_the_engine_imports_nothing_from_the_working_directory(tmp_path):
    (tmp_path / "packaging.py").write_text("open('imported', 'w')")
    script = Path(sys.executable).with_name("adapter-server")
    result = subprocess.run(
        [script, "serve", "--port", "0"], cwd=tmp_path, env=environment(), capture_output=True
    )
    assert (b"no base model" in result.stderr, (tmp_path / "imported").exists()) == (True, False)
