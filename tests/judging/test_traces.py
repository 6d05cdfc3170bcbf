"""The log line and the span of a request."""

import re
import shlex
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.classifiers import Classifiers
from tests.support.collector import attributes
from tests.support.saved import lora
from tests.support.server import wait_until

PARTS = ("slot_ms", "load_ms", "queue_ms", "generate_ms")
QUEUE_TIME = "vllm:request_queue_time_seconds_sum"
# Far longer than a load or twenty tokens take on a busy machine.
HELD_SECONDS = 4


def line_of(server, reply):
    pattern = rf"INFO Request (request_id=.?{re.escape(reply.headers['X-Request-Id'][:8])}.*)"
    wait_until(lambda: re.search(pattern, server.log))
    (line,) = re.findall(pattern, server.log)
    return dict(field.split("=", 1) for field in shlex.split(line))


def test_the_time_of_a_request_that_waits_for_a_slot_is_split(server, versions, llama_zoo):
    def ask(model):
        body = {"model": model, "prompt": "a", "max_tokens": 20, "ignore_eos": True}
        return server.http.post("/v1/completions", json=body)

    holder, waiter = (versions(llama_zoo.loras[each]) for each in ("qv", "patterned"))
    ask(holder)
    before = server.metric(QUEUE_TIME)
    with ThreadPoolExecutor(2) as pool:
        with server.paused():
            replies = [pool.submit(ask, holder)]
            wait_until(lambda: server.metric("vllm:num_requests_waiting"))
            replies.append(pool.submit(ask, waiter))
            wait_until(lambda: server.show(waiter)["use"]["waiting"])
            # The engine answers this after it has queued the first.
            server.post("/pause?mode=keep&clear_cache=false")
            time.sleep(HELD_SECONDS)
        first, second = (line_of(server, reply.result()) for reply in replies)
    assert (second["adapter"], second["version"], second["outcome"]) == (waiter, "1", "cut_off")
    assert second["reply_id"] == replies[1].result().json()["id"]
    took = [{part: float(line[part]) for part in PARTS} for line in (first, second)]
    assert [max(each, key=each.get) for each in took] == ["queue_ms", "slot_ms"]
    assert took[0]["queue_ms"] >= 1000 * HELD_SECONDS <= took[1]["slot_ms"]
    assert min(took[1].values()) > 0 and sum(took[1].values()) <= float(second["total_ms"]) + 1
    # The engine's own queue has held the first, and never saw the wait of the second.
    wait_until(lambda: server.metric(QUEUE_TIME) - before >= 2 * HELD_SECONDS)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/classify"])
def test_a_span_names_the_version_and_no_prompt_is_logged(
    server, client, collector, versions, llama_zoo, tmp_path, route
):
    is_chat, own = "chat" in route, uuid.uuid4().hex
    folder = (
        llama_zoo.loras["qv"]
        if is_chat
        else Classifiers(llama_zoo.model, tmp_path).add("c", lora())
    )
    name, key = versions(folder, name=f"{own}/bot"), client.create_key(own, f"{own}/").key
    given = f'{own} status=500 "'
    headers = {"Authorization": f"Bearer {key}", "X-Request-Id": given}
    headers["traceparent"] = f"00-{own}-00f067aa0ba902b7-01"
    body = {"model": name, "messages": [{"role": "user", "content": "my secret"}]}
    reply = server.http.post(
        route, json=body | ({"max_tokens": 2} if is_chat else {}), headers=headers
    )
    line = line_of(server, reply)
    assert [line[each] for each in ("request_id", "status", "tenant", "trace")] == [
        given,
        "200",
        f"{own}/",
        own,
    ]
    wait_until(lambda: len(collector.of_trace(own)) == 2)
    ours, vllms = (collector.of_trace(own)[each] for each in (f"POST {route}", "llm_request"))
    assert (ours.parent_span_id.hex(), vllms.parent_span_id) == ("00f067aa0ba902b7", ours.span_id)
    found = attributes(ours)
    assert (found["gen_ai.request.model"], found["gen_ai.response.model"]) == (name, f"{name}@1")
    assert (found["adapter_server.tenant"], found["gen_ai.response.id"]) == (
        f"{own}/",
        reply.json()["id"],
    )
    assert [found[f"adapter_server.{part}"] for part in PARTS] == [float(line[p]) for p in PARTS]

    wrong = server.http.post(route, json=body | {"messages": ["my secret"]})
    assert line_of(server, wrong)["outcome"] == "mistake"
    unfit = [{"role": "user", "content": [{"type": "image", "source": {"data": "my secret"}}]}]
    assert server.http.post(
        "/v1/messages", json={"model": name, "messages": unfit, "max_tokens": 1}
    ).is_error
    assert "my secret" not in server.log + str(collector.spans)
