"""`run-batch` against a server, and by itself as that server's replica."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.judging.conftest import ADMIN_KEY, API_KEY
from tests.support.classifiers import Classifiers
from tests.support.embedders import Embedders
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.saved import lora
from tests.support.server import SMALL_CACHE, run_cli, wait_until

PROMPT = random_tokens("batch", 20)
GREEDY = {"max_tokens": 2, "temperature": 0, "logprobs": 0, "return_token_ids": True}


def row(id, url="/v1/completions", **body):
    body = {"prompt": PROMPT, **GREEDY, **body} if url == "/v1/completions" else body
    return {"custom_id": str(id), "method": "POST", "url": url, "body": body}


def results(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_every_route_is_answered_beside_bad_rows(cli, versions, data, llama_zoo, tmp_path):
    bot, chat = versions(llama_zoo.loras["qv"]), [{"role": "user", "content": "é\u2028"}]
    guard = versions(Classifiers(llama_zoo.model, tmp_path).add("c", lora(), labels=2))
    search = versions(Embedders(llama_zoo.model, tmp_path).add("e"))
    good = [
        row(0, model=bot),
        row(1, "/v1/chat/completions", model=bot, messages=chat, max_tokens=2),
        row(2, "/v1/responses", model=bot, input="a", max_output_tokens=2),
        row(3, "/v1/messages", model=bot, messages=chat, max_tokens=2),
        row(4, "/v1/embeddings", model=search, input="a"),
        row(5, "/rerank", model=search, query="a", documents=["b"]),
        row(6, "/classify", model=guard, input="a"),
        row(7, "/tokenize", prompt="a"),
        row(8, "/v1/activations", prompt="a", layers=[0], format="safetensors"),
    ]
    bad = [row(0), row("a", model="typo"), row("b", stream=True), row("c", "/v1/keys"), [1]]
    file, out = data([*good, *bad, row("d", prompt="a" * 2**21)]), tmp_path / "out.jsonl"
    file.write_text(f"{file.read_text()}\n{{broken\r\n", "utf-16")
    ran = cli("run-batch", "-i", file, "-o", out)
    found = results(out)
    assert [each["error"] for each in found[:9]] == [None] * 9
    assert (ran.code, "16 rows. 7 of them have an `error`" in ran.err) == (0, True)
    assert [each["custom_id"] for each in found] == [*"0123456780abc", None, "d", None]
    choice = found[0]["response"]["body"]["choices"][0]
    assert gap_to_peft(llama_zoo, "qv", PROMPT, choice) <= TOLERANCES["float32"]
    lines = [each["error"]["message"].partition(":")[0] for each in found[9:]]
    assert lines == [f"line {number}" for number in (10, 11, 12, 13, 14, 15, 17)]
    assert (found[10]["response"]["status_code"], found[14]["response"]["status_code"]) == (
        404,
        413,
    )

    # Rows that are corrected take the place of their errors, and no other is sent again.
    assert cli("run-batch", "-i", data([*good, row("a")]), "-o", out).code == 0
    assert (results(out)[:9], [each["error"] for each in results(out)[9:]]) == (found[:9], [None])
    before = out.read_bytes()
    assert (
        "no result of a request in this input"
        in cli("run-batch", "-i", data(good[1:]), "-o", out).code
    )
    assert out.read_bytes() == before


def test_it_loads_each_adapter_once_and_resumes_after_a_kill(
    server, cli, versions, data, llama_zoo, tmp_path
):
    kinds = ["qv", "wide", "patterned"]
    names, out = [versions(llama_zoo.loras[kind]) for kind in kinds], tmp_path / "out.jsonl"
    file = data([row(at, model=names[at % 3]) for at in range(300)])
    words = ["run-batch", "-i", file, "-o", out, "--concurrency", "4"]
    command = [
        sys.executable,
        "-m",
        "adapter_server",
        *words,
        "--url",
        server.url,
        "--key",
        ADMIN_KEY,
    ]
    with subprocess.Popen(command) as first:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") >= 20)
        with server.paused():
            assert "another run writes" in cli(*words).code
            first.kill()
    whole = out.read_bytes()
    out.write_bytes(whole[:-9])
    assert cli(*words, key=API_KEY).code == 0
    found = results(out)
    assert [each["custom_id"] for each in found] == [str(at) for at in range(300)]
    assert set(whole.splitlines()[:-1]) < set(out.read_bytes().splitlines())
    for at, each in enumerate(found):
        choice = each["response"]["body"]["choices"][0]
        assert gap_to_peft(llama_zoo, kinds[at % 3], PROMPT, choice) <= TOLERANCES["float32"]
    assert sum(server.show(name)["use"]["requests"] for name in names) <= 305
    runs = defaultdict(list)
    for key, name in re.findall(rf" key=(\S+) .* adapter=({'|'.join(names)}) ", server.log):
        runs[key].append(name)
    assert len(runs) == 2
    # An adapter's first row can overtake only the three requests that are under way beside it.
    for order in runs.values():
        for name in set(order):
            assert sum(other < name for other in order[order.index(name) :]) <= 3


def test_an_answer_that_a_pause_has_cut_is_asked_for_again(
    server, cli, versions, data, llama_zoo, tmp_path
):
    name, out = versions(llama_zoo.prompts["short"]), tmp_path / "out.jsonl"
    long = {"model": name, "temperature": 0, "ignore_eos": True}
    chat = [{"role": "user", "content": "a"}]
    rows = [
        row(0, max_tokens=300, **long),
        row(1, "/v1/responses", input="a", max_output_tokens=300, **long),
        row(2, "/v1/messages", model=name, messages=chat, max_tokens=300, temperature=0),
    ]
    # Or the rows might still wait for its load when the engine aborts what it has.
    server.complete(name, "a")
    with ThreadPoolExecutor(1) as pool:
        with server.paused():
            running = pool.submit(cli, "run-batch", "-i", data(rows), "-o", out)
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 3)
            server.post("/pause?mode=abort&clear_cache=false")
        assert running.result().code == 0
    completion, response, message = (each["response"]["body"] for each in results(out))
    assert (completion["usage"]["completion_tokens"], response["usage"]["output_tokens"]) == (
        300,
        300,
    )
    assert message["stop_reason"] and server.show(name)["use"]["requests"] > 1 + len(rows)


@pytest.mark.slow
def test_by_itself_it_is_a_replica_whose_replies_count_on_the_other(
    client, versions, data, store, llama_zoo, tmp_path
):
    name, out = versions(llama_zoo.loras["qv"], llama_zoo.loras["wide"]), tmp_path / "out.jsonl"
    client.update_adapter(name, traffic={1: 50, 2: 50})
    file = data([row(at, model=name) for at in range(30)])
    flags = ["--model", llama_zoo.model, "--store", store, "--dtype", "float32", *SMALL_CACHE]
    ran = run_cli("run-batch", "-i", file, "-o", out, *flags)
    assert ran.returncode == 0, ran.stderr
    replies = [each["response"] for each in results(out)]
    for reply in replies:
        kind = "qv" if reply["versions"].endswith("@1") else "wide"
        assert (
            gap_to_peft(llama_zoo, kind, PROMPT, reply["body"]["choices"][0])
            <= TOLERANCES["float32"]
        )
        assert client.send_feedback(reply["body"]["id"], 1).model == reply["versions"]
    for version in client.get_adapter(name).versions:
        count = sum(reply["versions"] == f"{name}@{version.version}" for reply in replies)
        assert (version.use.requests, version.figures.requests) == (0, count)
        assert version.figures.feedback.count == count
