"""No request and no adapter harms another."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapter_commons.sources.peft_layout import WEIGHTS_FILE
from tests.support.isolation import (
    assert_logprobs_are_ones_own,
    assert_overflows_fail_alone,
    assert_seeds_hold,
)
from tests.support.parity import assert_parity, random_tokens
from tests.support.server import run_cli, wait_until

PROMPT = random_tokens("isolation", 12)
TEMPLATE = (
    "{% set text = messages[0].content %}{% if text == 'loop' %}{% for a in range(100000) %}"
    "{% for b in range(100000) %}{% endfor %}{% endfor %}{% elif text == 'grow' %}"
    "{{ text * 200000000 }}{% elif text == 'zero' %}{{ 1 // (4 - text | length) }}{% endif %}"
    "{{ text }}"
)


def test_an_adapter_that_overflows_fails_alone(server, llama_zoo, hostile):
    assert_overflows_fail_alone(server, llama_zoo, hostile)
    assert "overflowed in 3 requests" in server.show("flat")["warnings"][-1]
    assert server.show("wide")["warnings"] == []
    lines = re.findall(r"^\d{4}-\S+Z WARNING .*'flat@1' overflowed", server.log, re.MULTILINE)
    assert len(lines) == 3


def test_every_way_to_run_an_adapter_reports_its_overflow(server, hostile):
    server.add("diverged", hostile["diverged"])
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
    for route, body in [
        ("/v1/completions", {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}),
        ("/v1/completions", {"prompt": PROMPT, "n": 3}),
        ("/v1/completions", {"prompt": PROMPT, "use_beam_search": True, "n": 2}),
        ("/v1/completions", {"prompt": PROMPT, "structured_outputs": {"choice": ["a", "b"]}}),
        ("/v1/chat/completions", chat),
        ("/v1/activations", {"prompt": PROMPT, "layers": [1]}),
    ]:
        assert "'diverged@1' overflowed" in server.refusal(route, 400, model="diverged", **body)
    with server.stream("diverged", PROMPT) as reply:
        first = json.loads(next(reply.iter_lines()).removeprefix("data: "))
    assert "'diverged@1' overflowed" in first["error"]["message"]
    chat_stream = {"model": "diverged", "stream": True}
    for route, body in [("/v1/messages", chat), ("/v1/responses", {"input": "hi"})]:
        last = server.http.post(route, json=body | chat_stream).text.strip().split("\n\n")[-1]
        assert last.startswith("event: error"), last
        assert "'diverged@1' overflowed" in last


def test_a_costly_or_failing_template_is_refused_by_name(server, llama_zoo, tmp_path):
    folder = shutil.copytree(llama_zoo.prompts["short"], tmp_path / "own")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert run_cli("add", "own", folder, "--url", server.url).returncode == 0

    def chat(text):
        return {"model": "own", "messages": [{"role": "user", "content": text}], "max_tokens": 1}

    for text, words in [("loop", "CPU time"), ("grow", "memory"), ("zero", "ZeroDivision")]:
        message = server.refusal("/v1/chat/completions", 400, **chat(text))
        assert ("chat template of 'own'" in message, words in message) == (True, True), message
    assert server.post("/v1/chat/completions", **chat("abc"))["usage"]["prompt_tokens"] == 3


def test_an_overflow_of_the_callers_own_rows_is_not_held_against_the_adapter(server):
    body = {"model": "qv", "prompt": PROMPT, "soft_prompt": [[3e38] * 128] * 2}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.status_code == 200 or "soft_prompt" in reply.json()["error"]["message"]
    assert server.show("qv")["warnings"] == []


def test_a_prompt_of_padding_is_no_overflow(server):
    """Its embedding is zero, so all its logits are equal, as after some overflows."""
    assert server.complete("base", [0, 0])["usage"]["completion_tokens"] == 6


def test_what_counts_as_an_overflow_does_not_depend_on_the_batch(server, hostile, parts_zoo):
    """Beside a DoRA, a step runs through vLLM's layers, which overwrite their input."""
    server.add("flat", hostile["flat"])
    server.add("dora", parts_zoo.loras["dora"])

    def status(model):
        body = {"model": model, "prompt": [5, 6, 0], "max_tokens": 3, "temperature": 0}
        return server.http.post("/v1/completions", json=body).status_code

    assert server.together(status, [("flat",), ("dora",)]) == [status("flat"), 200]


def test_a_streamed_response_has_the_logprobs_of_tokens_without_text(server):
    """Most of this model's tokens are single bytes, and so often half of a character."""
    for text in ("ogfia", "a", "hello there", "b c d"):
        body = {"model": "wide", "input": text, "temperature": 0, "max_output_tokens": 24}
        body["include"] = ["message.output_text.logprobs"]
        (whole,) = server.post("/v1/responses", **body)["output"][0]["content"]
        lines = server.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        deltas = [event for event in events if event["type"] == "response.output_text.delta"]
        assert "".join(event["delta"] for event in deltas) == whole["text"]
        streamed = [each["logprob"] for event in deltas for each in event["logprobs"]]
        assert streamed == pytest.approx([each["logprob"] for each in whole["logprobs"]], abs=1e-3)
        assert events[-1]["response"]["usage"]["output_tokens"] == len(streamed)


def test_logprobs_beside_a_request_for_certain_tokens(server):
    assert_logprobs_are_ones_own(server)


def test_a_grammar_does_not_depend_on_the_first_one_that_the_engine_saw(server):
    # vLLM gives the first to xgrammar, which cannot keep to the second.
    schemas = [{"enum": [1]}, {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 20}]
    # Token 19 is "1". The random model would prefer white space.
    options = {"ignore_eos": False, "max_tokens": 9, "logit_bias": {"19": 50}}
    for schema, wanted in zip(schemas, (1, 14), strict=True):
        reply = server.complete("base", "a", structured_outputs={"json": schema}, **options)
        assert json.loads(reply["choices"][0]["text"]) == wanted


def test_many_samples_come_whole_and_seeded_and_let_others_in(server):
    def sample(**options):
        return server.complete("short", PROMPT, temperature=1, max_tokens=3, **options)["choices"]

    choices = sample(n=70, seed=100)
    assert [choice["index"] for choice in choices] == list(range(70))
    for at in (0, 33, 69):
        assert sample(seed=100 + at)[0]["token_ids"] == choices[at]["token_ids"]

    # The second of these would get the seed -1, which vLLM takes for none.
    once, again = ([choice["token_ids"] for choice in sample(n=3, seed=-2)] for _ in range(2))
    assert once == again

    with server.stream("base", PROMPT, n=600, temperature=1, max_tokens=2) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        assert server.metric("vllm:num_requests_waiting") <= 16
        events = [json.loads(line[6:]) for line in (first, *lines) if line.startswith("data: {")]
    ended = [c["index"] for event in events for c in event["choices"] if c["finish_reason"]]
    assert sorted(ended) == list(range(600))


def test_loaded_weights_do_not_depend_on_their_files(server, llama_zoo, store):
    models = ["wide", "ends", "long", "prefix", "table"]
    assert_parity(server, llama_zoo, models)
    files = {file: file.read_bytes() for file in store.glob(f"adapters/*/{WEIGHTS_FILE}")}
    try:
        for damage in (lambda content: bytes(len(content)), lambda content: b""):
            for file, content in files.items():
                file.write_bytes(damage(content))
            assert_parity(server, llama_zoo, models, seed=len(damage(b"x")) + 1)
    finally:
        for file, content in files.items():
            file.write_bytes(content)


def test_a_seed_gives_the_same_tokens_however_the_prefill_is_split(server):
    assert_seeds_hold(server)


def test_nothing_touches_a_sleeping_engine(server, llama_zoo):
    server.add("cold", llama_zoo.save_lora("cold"))
    server.http.post("/sleep?level=1").raise_for_status()
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(server.complete, "cold", PROMPT)
            wait_until(lambda: server.show("cold")["use"]["active"])
            refused = server.http.post("/v1/activations", json={"prompt": PROMPT, "layers": [0]})
            assert (refused.status_code, "asleep" in refused.text) == (503, True)
            assert server.show("cold")["residency"] == "disk"
        finally:
            server.http.post("/wake_up").raise_for_status()
        assert waiting.result()["usage"]["completion_tokens"] == 6
