"""`--transient-loads` on one replica."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.support.loads import PROMPT, is_right, listed, load, unload
from tests.support.server import wait_until


def test_loading_a_name_again_replaces_it_even_from_the_same_path(server, llama_zoo, tmp_path):
    """Stock vLLM would go on with the first one's cached blocks."""
    folder = shutil.copytree(llama_zoo.loras["qv"], tmp_path / "policy")
    load(server, "policy", folder).raise_for_status()
    assert server.show("policy")["residency"] != "disk"
    assert is_right(llama_zoo, "qv", server.complete("policy", PROMPT))
    with ThreadPoolExecutor() as pool:
        with server.paused():
            running = pool.submit(server.complete, "policy", PROMPT)
            wait_until(lambda: server.show("policy")["use"]["active"])
            shutil.copytree(llama_zoo.loras["wide"], folder, dirs_exist_ok=True)
            assert load(server, "policy", folder, "/load_lora_adapter").json() == {"status": "ok"}
            shutil.rmtree(folder)
        assert is_right(llama_zoo, "qv", running.result())
    assert is_right(llama_zoo, "wide", server.complete("policy", PROMPT))
    assert (listed(server)["policy"]["parent"], server.show("policy")["is_transient"]) == (
        "base",
        True,
    )
    as_prime_rl = {
        "token_ids": PROMPT,
        "sampling_params": {"temperature": 0, "max_tokens": 6, "ignore_eos": True},
    }
    sampled = server.post("/inference/v1/generate", model="policy", **as_prime_rl)["choices"][0]
    assert sampled["token_ids"] == server.complete("policy", PROMPT)["choices"][0]["token_ids"]
    assert server.http.get("/v1/events?name=policy").json()["data"] == []
    assert [unload(server, "policy").status_code for _ in range(2)] == [200, 404]
    wait_until(lambda: not server.stored() and not server.metric("adapter_server_loaded_adapters"))


def test_a_bad_push_is_refused_and_the_last_one_stays(server, llama_zoo, tmp_path):
    load(server, "careful", llama_zoo.loras["qv"]).raise_for_status()
    folder = shutil.copytree(llama_zoo.loras["wide"], tmp_path / "cut")
    (folder / "adapter_model.safetensors").write_bytes(b"half")
    assert [load(server, "careful", path).status_code for path in (folder, "/etc")] == [400, 403]
    assert is_right(llama_zoo, "qv", server.complete("careful", PROMPT))
    server.http.delete("/v1/adapters/careful").raise_for_status()
    assert "careful" not in listed(server)


def test_it_hides_a_stored_name_and_never_touches_it(server, llama_zoo):
    def answers_as(source):
        return is_right(llama_zoo, source, server.complete("both", PROMPT))

    before = server.add("both", llama_zoo.loras["qv"])
    assert unload(server, "both").status_code == 404
    load(server, "both", llama_zoo.loras["wide"]).raise_for_status()
    assert answers_as("wide")
    assert server.http.post("/v1/adapters/both/rollback").status_code == 409
    wait_until(lambda: server.metric("adapter_server_loaded_adapters") == 1)
    unload(server, "both").raise_for_status()
    assert answers_as("qv") and server.show("both")["etag"] == before["etag"]

    load(server, "both", llama_zoo.loras["wide"]).raise_for_status()
    assert server.upload("both", llama_zoo.loras["qv"]).status_code == 409
    assert server.http.put("/v1/adapters/sum", json={"merge": {"both": 1}}).status_code == 409
    server.http.delete("/v1/adapters/both").raise_for_status()
    assert answers_as("qv")
    server.http.delete("/v1/adapters/both").raise_for_status()
    wait_until(lambda: not server.stored())
