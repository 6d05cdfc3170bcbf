"""`score_from` scores the end of a prompt, and takes the rest from the prefix cache."""

import json
from itertools import chain

import pytest

from tests.support.hostile import RARE_TOKEN
from tests.support.parity import concurrently, every_model, random_tokens
from tests.support.scoring import assert_scoring, score
from tests.support.server import wait_until

COMPLETIONS = "/v1/completions"
PROMPT = random_tokens("score_from", 70)


def test_every_kind_of_adapter(server, llama_zoo):
    assert_scoring(server, llama_zoo, list(dict.fromkeys(every_model(llama_zoo))))


def test_preemption(server, llama_zoo):
    before = server.metric("vllm:num_preemptions_total")
    cases = [
        (model, random_tokens(at % 2, 50 + 10 * at), 40 + 7 * at)
        for at, model in enumerate(["base", "long", "prefix", "ends"] * 2)
    ]
    concurrently(lambda *case: score(server, llama_zoo, *case, new=90), cases)
    wait_until(lambda: server.metric("vllm:num_preemptions_total") > before)


def test_the_scores_are_the_end_of_those_without_it(server):
    body = {"model": "ends+short", "prompt": [PROMPT, [*PROMPT, 9]], "max_tokens": 1, "n": 2}
    whole, ends = (
        server.post(COMPLETIONS, **body, prompt_logprobs=2, score_from=first)["choices"]
        for first in (None, 66)
    )
    for one, other in zip(whole, ends, strict=True):
        assert other["prompt_logprobs"][:66] == [None] * 66
        pairs = zip(one["prompt_logprobs"][66:], other["prompt_logprobs"][66:], strict=True)
        for expected, found in pairs:
            assert found == {id: pytest.approx(each, abs=1e-4) for id, each in expected.items()}


def test_characters_that_take_several_tokens(server):
    body = {"model": "base", "prompt": "héllo 日本語 🙂 ok", "max_tokens": 0, "echo": True}
    (whole,) = server.post(COMPLETIONS, **body, logprobs=3)["choices"]
    expected = whole["logprobs"]
    assert "" in expected["tokens"]
    for first in range(2, len(expected["tokens"])):
        (choice,) = server.post(COMPLETIONS, **body, logprobs=3, score_from=first)["choices"]
        found = choice["logprobs"]
        for field in ("tokens", "text_offset"):
            assert found[field] == expected[field]
        assert found["top_logprobs"][:first] == [None] * first
        tops = (map(set, each["top_logprobs"][first:]) for each in (found, expected))
        assert [*next(tops)] == [*next(tops)]


def test_a_chat(server):
    body = {"model": "long", "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1}
    whole, ends = (
        server.post("/v1/chat/completions", **body, prompt_logprobs=0, score_from=first)
        for first in (None, 5)
    )
    assert ends["prompt_logprobs"][:5] == [None] * 5
    for expected, found in zip(*(r["prompt_logprobs"][5:] for r in (whole, ends)), strict=True):
        assert found == {id: pytest.approx(each, abs=1e-4) for id, each in expected.items()}


def test_a_stream(server):
    options = {"echo": True, "score_from": 68, "max_tokens": 2}
    with server.stream("long", PROMPT, **options) as reply:
        lines = [line for line in reply.iter_lines() if line.startswith("data: {")]
    chunks = [json.loads(line[6:])["choices"][0]["logprobs"]["token_logprobs"] for line in lines]
    expected = server.complete("long", PROMPT, **options)["choices"][0]["logprobs"]
    assert [*chain(*chunks)] == pytest.approx(expected["token_logprobs"], abs=1e-4)


def test_another_requests_overflow_in_the_cached_blocks(server, llama_zoo, hostile):
    server.add("rare", hostile["rare"])
    prompt = random_tokens("spoilt", 35)

    def call(tokens):
        if RARE_TOKEN in tokens:
            assert "overflowed" in server.refusal(COMPLETIONS, 400, model="rare", prompt=tokens)
            return None
        body = {"echo": True, "max_tokens": 1, "score_from": 34}
        return server.complete("rare", tokens, **body)["choices"][0]["logprobs"]["token_logprobs"]

    _, beside = server.together(call, [([*prompt[:33], RARE_TOKEN],), (prompt,)])
    assert beside == pytest.approx(call(prompt), abs=1e-4)
    own = {"prompt": [*prompt, RARE_TOKEN, 9], "prompt_logprobs": 0, "score_from": 34}
    assert "overflowed" in server.refusal(COMPLETIONS, 400, model="rare", **own)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"score_from": 70}, "last token is number 69"),
        ({"score_from": 10**30}, "score_from"),
        *(({"score_from": odd}, "give a token's position") for odd in (-1, 1.5, "3", True, [3])),
        ({"score_from": 3, "prompt_logprobs": None}, "also give prompt_logprobs"),
        ({"score_from": 3, "use_beam_search": True}, "beam search"),
        ({"vllm_xargs": {"adapter_server_scores_from": 99}}, "is reserved"),
    ],
)
def test_refusals(server, fields, words):
    body = {"model": "long", "prompt": PROMPT, "prompt_logprobs": 0, **fields}
    assert words in server.refusal(COMPLETIONS, 400, **body)
