"""A release from staging to rollback, through the client and the commands."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from zipfile import ZipFile

import peft
import pytest
import torch

from adapter_server import Client, RefusalError
from tests.live.conftest import ADMIN_KEY, PROMPT
from tests.support.browser import add_source, chromium, console, open_adapter
from tests.support.parity import TOLERANCES, gap_to_peft
from tests.support.server import run_cli, wait_until


@pytest.fixture
def client(server):
    return Client(server.url, ADMIN_KEY)


def status_of(call, *args, **kwargs):
    with pytest.raises(RefusalError) as error:
        call(*args, **kwargs)
    return error.value.status


def test_no_request_fails_or_is_wrong_during_a_release(server, client, folders, llama_zoo):
    first = client.add_adapter("bot", folders["qv"]).version
    replies, done = [], threading.Event()
    body = {"prompt": PROMPT, "max_tokens": 2, "temperature": 0, "logprobs": 0, "model": "bot"}

    def keep_asking():
        for _ in range(5000):
            if done.is_set():
                return
            replies.append(
                server.http.post("/v1/completions", json=body | {"return_token_ids": True})
            )

    def versions_seen(count=12):
        start = len(replies) + 3
        wait_until(lambda: len(replies) >= start + count)
        return {int(r.headers["X-Adapter-Versions"].partition("@")[2]) for r in replies[start:]}

    with ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(keep_asking) for _ in range(3)]
        try:
            staged = client.add_adapter(
                "bot", folders["wide"], activate=False, warm=True, labels={"eval": "0.91"}
            )
            second = staged.added_version
            assert (staged.version, versions_seen()) == (first, {first})
            client.update_adapter("bot", traffic={first: 50, second: 50}, if_match=staged.etag)
            assert versions_seen(40) == {first, second}
            label = f'{{adapter="bot",version="{second}"}}'
            assert server.metric(f"adapter_server_version_requests_total{label}") > 0
            assert (
                server.metric(f"adapter_server_version_time_to_first_token_seconds_count{label}")
                > 0
            )
            assert (
                status_of(client.update_adapter, "bot", current=second, if_match=staged.etag) == 412
            )
            promoted = client.update_adapter("bot", current=second, aliases={"before": first})
            assert (promoted.traffic, versions_seen()) == ({}, {second})
            client.rollback_adapter("bot")
            assert versions_seen() == {first}
        finally:
            done.set()
    assert not any(each.result() for each in asking)
    assert {reply.status_code for reply in replies} == {200}
    sources = {f"bot@{first}": "qv", f"bot@{second}": "wide"}
    for reply in {
        (r.headers["X-Adapter-Versions"], str(r.json()["choices"])): r for r in replies
    }.values():
        source = sources[reply.headers["X-Adapter-Versions"]]
        assert (
            gap_to_peft(llama_zoo, source, PROMPT, reply.json()["choices"][0])
            <= TOLERANCES["float32"]
        )
    old, new = client.get_adapter("bot").versions
    assert old.use.requests + new.use.requests == len(replies)
    assert (new.labels, new.source, new.added_by, new.use.errors) == (
        {"eval": "0.91"},
        "upload",
        "admin",
        0,
    )
    actions = [event.action for event in client.list_events("bot")]
    assert actions == ["add", "stage", "update", "promote", "rollback"]


def test_staged_and_aliased_versions_answer_as_peft(server, client, folders, answers_as):
    number = client.add_adapter("new", folders["short"], activate=False, warm=True).added_version
    assert client.get_adapter("new").residency == "host"
    assert "promote one" in server.refusal("/v1/completions", 404, model="new", prompt="a")
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["base"]
    client.update_adapter("new", aliases={"next": number})
    client.add_adapter("lora", folders["qv"])
    assert answers_as("lora+new@next", "qv+short").endswith(f"+new@{number}")
    assert status_of(client.remove_adapter, f"new@{number}") == 409
    client.update_adapter("new", aliases={"next": None})
    client.remove_adapter(f"new@{number}")
    assert status_of(client.get_adapter, "new") == 404


@pytest.mark.parametrize(
    ("unclear", "words"),
    [
        ({"data": {"stage": "true"}}, "activate=false"),
        ({"data": {"activate": ""}}, "activate=false"),
        ({"params": {"activate": "false"}}, "go into the body"),
    ],
)
def test_an_upload_that_may_be_meant_for_staging_does_not_go_live(server, folders, unclear, words):
    files = [("files", (file.name, file.read_bytes())) for file in folders["qv"].iterdir()]
    reply = server.http.put("/v1/adapters/unclear", files=files, **unclear)
    assert (reply.status_code, words in reply.text) == (400, True)


def test_a_user_keeps_their_version_on_every_api(server, client, folders):
    numbers = [client.add_adapter("ab", folders[name]).version for name in ("short", "twin-a")]
    client.update_adapter("ab", traffic=dict.fromkeys(numbers, 50))
    chat, seen = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, set()
    for user in "abcdef":
        bodies = {
            "/v1/completions": {"prompt": "a", "max_tokens": 1, "user": user},
            "/v1/chat/completions": chat | {"user": user},
            "/v1/responses": {"input": "a", "max_output_tokens": 1, "user": user},
            "/v1/messages": chat | {"metadata": {"user_id": user}},
        }
        replies = (server.http.post(r, json=body | {"model": "ab"}) for r, body in bodies.items())
        (version,) = {reply.headers["X-Adapter-Versions"] for reply in replies}
        seen.add(version)
    assert len(seen) == 2
    assert server.http.get("/v1/models/ab").json()["versions"] == f"ab@{numbers[1]}"


def test_a_live_model_and_a_state_dict_are_pushed(client, llama_zoo, answers_as):
    model = copy.deepcopy(llama_zoo.reference("qv"))
    model.load_adapter(llama_zoo.loras["patterned"], "second", torch_device="cpu")
    model.set_adapter("second")
    client.add_adapter("live", model)
    answers_as("live", "patterned")
    config = model.peft_config["default"]
    client.add_adapter("live", peft.get_peft_model_state_dict(model), config=config)
    answers_as("live", "qv")
    client.add_adapter("live", llama_zoo.reference("short"))
    answers_as("live", "short")
    with pytest.raises(RefusalError, match="config="):
        client.add_adapter("live", {"a": torch.zeros(1)})


def test_a_pair_is_exported_in_halves(client, folders, answers_as, tmp_path):
    for name in ("qv", "short"):
        client.add_adapter(name, folders[name])
    client.compose_adapters("pair", "qv", "short")
    assert status_of(client.export_adapter, "pair", tmp_path / "whole") == 400
    for part in ("weights", "prompt"):
        client.add_adapter(part, client.export_adapter("pair", tmp_path / part, part=part))
    answers_as("weights+prompt", "qv+short")
    assert client.get_adapter("weights").digest == client.get_adapter("qv").digest


def test_a_version_records_the_commit_that_it_came_from(client, folders, hub):
    commit = hub.publish("team/released", "main", folders["qv"])
    source = client.add_adapter("from-hub", "team/released").versions[-1].source
    assert source == f"hf://team/released@{commit}"


@pytest.mark.slow
def test_the_console_adds_from_the_hub(server, folders, hub, answers_as):
    commit = hub.publish("team/clicked", "main", folders["qv"])
    with chromium() as browser, console(browser, server.url, ADMIN_KEY) as page:
        add_source(page, "clicked", "team/clicked")
        open_adapter(page, "clicked")
        assert f"hf://team/clicked@{commit}" in page.locator("#versions").text_content()
    answers_as("clicked", "qv")


@pytest.mark.slow
def test_the_commands(server, folders, tmp_path):
    def cli(*arguments):
        result = run_cli(*arguments, "--url", server.url, "--admin-key", ADMIN_KEY)
        assert result.returncode == 0, result.stderr
        return result.stdout

    cli("add", "typed", folders["qv"])
    assert "Staged typed@2" in cli("add", "typed", folders["wide"], "--stage", "--label", "a=b=c")
    assert "10% of the traffic; a='b=c'" in cli("split", "typed", "1=90", "2=10%")
    assert "alias prod" in cli("alias", "typed", "prod=2")
    assert json.loads(cli("label", "typed@2", "a=", "--json"))["versions"][1]["labels"] == {}
    assert "kept loaded" in cli("keep-loaded", "typed")
    assert "Serving typed@2" in cli("promote", "typed", "2")
    cli("export", "typed@1", tmp_path / "one.zip")
    assert "adapter_model.safetensors" in ZipFile(tmp_path / "one.zip").namelist()
    assert "Removed typed@1" in cli("remove", "typed@1")
    assert "current: 1 -> 2" in cli("events", "typed")
    server.complete("typed", PROMPT)
    (row,) = [row for row in json.loads(cli("usage", "--json")) if row["model"] == "typed"]
    assert (row["key"], row["requests"], row["prompt_tokens"]) == ("admin", 1, len(PROMPT))
