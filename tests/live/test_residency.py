"""Loading, eviction and admission. The server has 1 slot and 2 host places of each kind."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.live.conftest import PROMPT
from tests.support.parity import concurrently
from tests.support.server import read_choice, wait_until


@pytest.mark.parametrize(
    ("kind", "names"),
    [("soft_prompt", ["short", "p-tuned", "twin-a"]), ("lora", ["wide", "qv", "patterned"])],
)
def test_eviction_from_device_to_host_to_disk_needs_no_source(
    server, home, folders, answers_as, kind, names
):
    def slot_counts():
        events = ("hits", "misses", "evictions")
        return [server.metric(f'adapter_server_slot_{e}_total{{kind="{kind}"}}') for e in events]

    wait_until(lambda: server.metric("adapter_server_loaded_adapters") == 0)
    for name in names:
        source = shutil.copytree(folders[name], home / "root" / name)
        added = server.http.put(f"/v1/adapters/{name}", json={"source": str(source)}).json()
        assert added["residency"] == "disk"
        shutil.rmtree(source)
    before = slot_counts()
    for name in [*names, names[-1]]:
        server.complete(name, [5, 6], cache_salt=str(slot_counts()))
    assert [server.show(name)["residency"] for name in names] == ["disk", "host", "device"]
    assert [now - then for now, then in zip(slot_counts(), before, strict=True)] == [1, 3, 2]
    concurrently(answers_as, [(name, name) for name in names])


def test_a_waiting_lora_goes_before_later_requests_and_a_full_queue_gives_429(server, folders):
    server.add("busy", folders["wide"])
    server.add("rare", folders["qv"])
    finished = []

    def ask(model):
        server.complete(model, PROMPT, max_tokens=20)
        finished.append(model)

    with ThreadPoolExecutor() as pool, server.stream("busy", PROMPT, max_tokens=400) as ahead:
        with server.paused():
            asked = []
            for model in ("rare", "busy", "busy", "busy"):
                asked.append(pool.submit(ask, model))
                wait_until(lambda: server.metric("adapter_server_waiting_requests") == len(asked))
            for route, body in [
                ("/v1/completions", {"prompt": "a"}),
                ("/v1/completions", {"prompt": "a", "stream": True}),
                ("/v1/responses", {"input": "a", "stream": True}),
            ]:
                refused = server.http.post(route, json={"model": "rare", **body})
                assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        # Nobody reads the stream that is ahead, and it still gives up its slot.
        for future in asked:
            future.result()
        assert len(read_choice(ahead.iter_lines())["token_ids"]) == 400
    assert finished == ["rare", "busy", "busy", "busy"]


def test_a_stream_that_is_never_read_keeps_no_other_lora_waiting(server, folders, answers_as):
    server.add("unread", folders["wide"])
    server.add("other", folders["qv"])
    # Responses repeats the tools in its first events, before its run starts.
    tools = [{"type": "function", "name": "f", "description": "x" * 12_000_000}]
    body = {"model": "unread", "input": "a", "tools": tools, "tool_choice": "none", "stream": True}
    with server.http.stream("POST", "/v1/responses", json=body) as unread:
        assert unread.status_code == 200
        answers_as("other", "qv")
        assert server.show("unread")["use"]["active"] == 1


def test_damaged_store_files_are_refused_until_the_adapter_is_added_again(
    server, home, folders, answers_as
):
    wait_until(lambda: server.metric("adapter_server_loaded_adapters") == 0)
    digest = server.add("rotten", folders["qv"])["digest"]
    file = home / "store" / "adapters" / digest / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\0\0")
    # One that an earlier test has left would still serve.
    for copy in file.parent.glob("packed-*"):
        copy.unlink()
    message = server.refusal("/v1/completions", 503, model="rotten", prompt="a", stream=True)
    assert "'rotten'" in message
    assert server.refusal("/v1/completions", 503, model="rotten", prompt="a") == message
    assert server.log.count("Z WARNING Adapter 'rotten' could not be loaded: its files") == 1
    assert "add it again" in server.show("rotten")["error"]
    server.add("rotten", folders["wide"])
    assert "damaged" in server.refusal("/v1/adapters/rotten/rollback", 503)
    answers_as("rotten", "wide")
    assert server.add("rotten", folders["qv"])["error"] is None
    answers_as("rotten", "qv")


def test_metrics_and_use_per_adapter(server, folders):
    def metric(name):
        return server.metric(f'adapter_server_{name}{{adapter="counted"}}')

    wait_until(lambda: server.metric("adapter_server_loaded_adapters") == 0)
    server.add("counted", folders["twin-a"])
    server.complete("counted", PROMPT, max_tokens=5, n=2, temperature=1, cache_salt="uncached")
    with server.stream("counted", PROMPT, max_tokens=7) as stream:
        stream.read()
    server.refusal("/v1/completions", 400, model="counted", prompt=[5] * 500)

    assert (metric("requests_total"), metric("errors_total")) == (3, 1)
    assert (metric("prompt_tokens_total"), metric("generation_tokens_total")) == (140, 17)
    assert (metric("time_to_first_token_seconds_count"), metric("load_seconds_count")) == (2, 1)
    assert metric("residency") == 2
    use = server.show("counted")["use"]
    assert (use["requests"], use["active"]) == (3, 0)

    server.http.delete("/v1/adapters/counted")
    text = server.http.get("/metrics").text
    assert "counted" not in text.replace("counted ", "")
    assert text.count("vllm:lora_requests_info{") == 1
