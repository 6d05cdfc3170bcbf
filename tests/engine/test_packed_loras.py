"""On a CPU, a LoRA's later loads read its packed copy."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from adapter_server.serving.verifier import _TRUSTED_SECONDS
from tests.support.parity import TOLERANCES, assert_parity, gap_to_peft, random_tokens
from tests.support.server import NO_RESERVE, ONE_PROCESS, SMALL_CACHE, Server, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU packs no LoRA"),
]


PROMPT = random_tokens("packed", 20)


def damaged_during_a_sleep(server, name, file):
    """The reply to a request whose load has checked `file`, and then waits for the engine."""
    assert server.show(name)["residency"] == "disk"
    body = {"model": name, "prompt": PROMPT, "temperature": 0, "logprobs": 1}
    with ThreadPoolExecutor() as pool:
        server.post("/sleep")
        try:
            reply = pool.submit(
                server.http.post, "/v1/completions", json=body | {"return_token_ids": True}
            )
            wait_until(lambda: server.show(name)["use"]["active"])
            time.sleep(0.5)
            file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
        finally:
            server.post("/wake_up")
        return reply.result()


def test_copies_serve_after_an_eviction_and_never_when_they_are_wrong(llama_zoo, tmp_path):
    def serve(dtype):
        flags = [*llama_zoo.flags(), "--store", tmp_path, "--dtype", dtype, *SMALL_CACHE]
        flags += ["--max-loras", 2, "--max-cpu-loras", 2, "--no-enable-prefix-caching"]
        return Server(flags, ONE_PROCESS | NO_RESERVE)

    def copies():
        return {file: file.stat().st_ino for file in tmp_path.glob("adapters/*/packed-*")}

    def use_all(dtype="float32"):
        for name in llama_zoo.loras:
            assert_parity(server, llama_zoo, [name, f"{name}+short", "base"], dtype=dtype)

    with serve("float32") as server:
        assert server.log.count("INFO CPU kernels: LoRA kernel on; packed weights") == 1
        time.sleep(_TRUSTED_SECONDS)
        use_all()
        first, entry = copies(), tmp_path / "adapters" / server.show("qv")["digest"]
        assert 2 < len(first) < len(llama_zoo.loras)
        use_all()
        assert copies() == first

        for file in first:
            file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
        damaged = {file: file.read_bytes() for file in first}
        use_all()
        assert all(file.read_bytes() != damaged[file] for file in copies())

        weights = entry / "adapter_model.safetensors"
        reply = damaged_during_a_sleep(server, "qv", next(entry.glob("packed-*")))
        choice = reply.raise_for_status().json()["choices"][0]
        assert gap_to_peft(llama_zoo, "qv", PROMPT, choice) <= TOLERANCES["float32"]
        prompt = tmp_path / "adapters" / server.show("long")["digest"] / weights.name
        reply = damaged_during_a_sleep(server, "long", prompt)
        assert (reply.status_code, "damaged" in reply.text) == (503, True)
        # The first round evicts the LoRA, and the second makes its copy again.
        for _ in range(2):
            use_all()

        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        use_all()
        next(entry.glob("packed-*")).unlink()
        assert "damaged" in server.refusal("/v1/completions", 503, model="qv", prompt="a")

    with serve("bfloat16") as server:
        server.add("qv", llama_zoo.loras["qv"])
        time.sleep(_TRUSTED_SECONDS)
        for _ in range(2):
            use_all("bfloat16")
        assert len(copies().keys() - first.keys()) == len(first)
