"""Feedback, and the figures of a split."""

import json

import pytest

from adapter_server import Client, RefusalError
from tests.support.classifiers import Classifiers
from tests.support.saved import lora
from tests.support.server import wait_until

CHAT = [{"role": "user", "content": "a"}]
BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": CHAT, "max_tokens": 1},
}


@pytest.fixture
def split(client, versions, llama_zoo):
    name = versions(llama_zoo.prompts["twin-a"], llama_zoo.prompts["twin-b"])
    client.update_adapter(name, traffic={1: 50, 2: 50})
    return name


def status_of(call, *args):
    with pytest.raises(RefusalError) as error:
        call(*args)
    return error.value.status


def id_in(reply):
    if "event-stream" not in reply.headers["Content-Type"]:
        return reply.json()["id"]
    first = json.loads(
        next(line for line in reply.text.split("\n") if line.startswith("data: "))[6:]
    )
    return (first.get("response") or first.get("message") or first)["id"]


def test_it_counts_once_for_the_version_that_wrote_the_reply(server, client, split):
    written = {}
    for route, body in BODIES.items():
        for stream in (False, True):
            sent = body | {"model": split, "stream": stream}
            # A gateway may give every request an id, and even the same one.
            reply = server.http.post(route, json=sent, headers={"X-Request-Id": "same"})
            written[id_in(reply)] = reply.headers["X-Adapter-Versions"]
    client.update_adapter(split, current=2)
    for id, version in written.items():
        first, again = client.send_feedback(id, 0.5), client.send_feedback(id.upper(), 0.5)
        assert (first.model, first.is_new, again.is_new) == (version, True, False)
    assert status_of(client.send_feedback, id, 1) == 409
    counts = [version.feedback.count for version in client.get_adapter(split).versions]
    assert counts == [list(written.values()).count(f"{split}@{at}") for at in (1, 2)]
    assert sum(counts) == 8


def test_only_the_tenant_that_asked_may_rate(server, client, versions, tiny_llama, tmp_path):
    name = versions(Classifiers(tiny_llama, tmp_path).add("c", lora()), name="acme/guard")
    keys = [
        client.create_key(f"rater-{at}", own).key for at, own in enumerate(["acme/", "acme/", "b/"])
    ]
    headers = {"Authorization": f"Bearer {keys[0]}"}
    id = server.http.post("/classify", json={"model": name, "input": "a"}, headers=headers).json()[
        "id"
    ]
    for stranger in (Client(server.url, keys[2]), client):
        assert status_of(stranger.send_feedback, id, 0) == 404
    colleague = Client(server.url, keys[1])
    forged = id[:-20] + ("a" if id[-20] != "a" else "b") + id[-19:]
    for wrong in (forged, id[:-8], "é", "", server.complete("base", "a")["id"]):
        assert status_of(colleague.send_feedback, wrong, 0) == 404
    for score in ("NaN", "1e9", '"good"', "null"):
        body = f'{{"id": "{id}", "score": {score}}}'
        assert server.http.post("/v1/feedback", content=body, headers=headers).status_code == 400
    assert colleague.send_feedback(id, 1).model == "acme/guard@1"
    client.remove_adapter(name)
    assert status_of(colleague.send_feedback, id, 1) == 404


def test_a_splits_figures_have_one_window_and_only_the_requests_that_it_drew(server, client, split):
    def ask(model=split, **fields):
        body = {"model": model, "prompt": "a", "max_tokens": 3, "ignore_eos": True, **fields}
        return server.http.post("/v1/completions", json=body)

    ask(), client.update_adapter(split, traffic={1: 60, 2: 40})
    drawn = {ask(user=f"u{n}").headers["X-Adapter-Versions"]: f"u{n}" for n in range(30)}
    client.update_adapter(split, traffic={1: 50, 2: 50})
    client.update_adapter(split, traffic={1: 60, 2: 40})
    user = {"safety_identifier": drawn[f"{split}@2"]}
    assert {ask(**user).headers["X-Adapter-Versions"] for _ in range(3)} == {f"{split}@2"}
    ask(**user, allowed_token_ids=[5], stop_token_ids=[5]), ask(**user, prompt="a" * 600)
    ask(f"{split}@1"), server.post("/tokenize", model=split, prompt="a")
    old, new = (version.figures for version in client.get_adapter(split).versions)
    assert (old.requests, new.requests, new.mistakes, new.failures) == (0, 5, 1, 0)
    assert new.unfinished == 0
    assert (new.cut_off_rate, new.first_token_ms > 0, new.per_token_ms > 0) == (0.75, True, True)
    assert sum(period.requests for period in client.list_figures(split).data) == 36
    label = f'{{adapter="{split}",version="2"}}'
    assert server.metric(f"adapter_server_version_failures_total{label}") == 0
    assert server.metric(f"adapter_server_version_errors_total{label}") == 1


def test_an_answer_that_its_caller_gives_up_is_unfinished(server, client, split):
    with server.paused():
        with server.stream(split, "a"):
            pass
        wait_until(lambda: not client.get_adapter(split).use.active)
    wait_until(lambda: sum(v.figures.unfinished for v in client.get_adapter(split).versions) == 1)
    assert "outcome=unfinished" in server.log.rpartition(f"model={split}")[0][-200:]
