"""Parity under everything that the scheduler can do to a request."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from adapter_server.bridge.messages import STAMPS_KEY
from prompt_adapter.placeholders import cache_salt
from tests.support.parity import (
    TOLERANCES,
    assert_core_cases,
    assert_parity,
    assert_preemption,
    concurrently,
    gap_to_peft,
    random_tokens,
)
from tests.support.pooled import as_embedders, assert_vectors, vector_gap
from tests.support.server import read_choice, wait_until
from tests.support.tensors import rows_of

CHAT = [{"role": "user", "content": "hello"}]
EXACT = TOLERANCES["float32"]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_core_cases_with_more_adapters_than_slots(server, llama_zoo):
    assert_core_cases(server, llama_zoo)


def test_embedders_pool_over_several_steps(server, llama_zoo):
    assert_vectors(server, llama_zoo)


def test_a_mean_starts_again_after_a_preemption(server, llama_zoo):
    """Each text takes five steps, and nothing else runs, so a reset preempts one in the middle."""
    before = server.metric(counter := "vllm:num_preemptions_total")
    with as_embedders(server, llama_zoo, {"wide": "mean"}) as modes, ThreadPoolExecutor() as pool:
        gap = pool.submit(vector_gap, server, llama_zoo, modes, [300] * 40)
        wait_until(lambda: server.metric("vllm:num_requests_running") or gap.done())
        for _ in range(30):
            server.http.post("/reset_prefix_cache?reset_running_requests=true").raise_for_status()
            time.sleep(0.02)
        assert gap.result() <= EXACT
    wait_until(lambda: server.metric(counter) > before)


def test_more_soft_prompts_than_slots_within_one_step(server, llama_zoo):
    # 3 + 20 + 40 virtual tokens and 2 real ones each fit one step, which has 2 slots.
    models, prompt = ["short", "p-tuned", "twin-a"], [7, 8]
    steps = server.metric("vllm:iteration_tokens_total_count")
    with ExitStack() as stack:
        with server.paused():
            options = {"max_tokens": 1, "cache_salt": "one step"}
            streams = [stack.enter_context(server.stream(m, prompt, **options)) for m in models]
            # A round trip to the engine, behind the requests.
            server.http.get("/is_paused")
        choices = [read_choice(stream.iter_lines()) for stream in streams]
    wait_until(lambda: server.metric("vllm:iteration_tokens_total_count") == steps + 1, 5)
    for model, choice in zip(models, choices, strict=True):
        assert gap_to_peft(llama_zoo, model, prompt, choice) <= EXACT


def test_preempted_requests_give_the_unconstrained_answer(server, llama_zoo):
    assert_preemption(server, llama_zoo)


def test_base_requests_get_no_lora_when_every_slot_is_full(server, llama_zoo):
    assert_parity(server, llama_zoo, ["wide", "base", "qv", "base"] * 2, max_tokens=40)


def test_concurrent_scoring_with_lora_on(server, llama_zoo):
    models = ["wide", "base", "qv", "short", "wide+twin-a", "base", "qv", "wide"]
    assert_parity(server, llama_zoo, models, seed="score", echo=True, max_tokens=1)


def test_a_repeated_soft_prompt_hits_the_cache_and_its_twin_does_not(server, llama_zoo):
    prompt = random_tokens("twins", 60)
    for model, cached in [("twin-a", 0), ("twin-b", 0), ("twin-a", 56), ("twin-b", 56)]:
        reply = server.complete(model, prompt, cache_salt="same client")
        assert cached_tokens(reply) == cached  # 3 blocks, less 40 virtual tokens
        assert gap_to_peft(llama_zoo, model, prompt, reply["choices"][0]) <= EXACT


def test_different_texts_share_the_blocks_of_a_soft_prompt(server):
    server.complete("long", random_tokens("first", 5))
    hits = server.metric("vllm:prefix_cache_hits_total")
    assert cached_tokens(server.complete("long", random_tokens("second", 5))) == 0
    wait_until(lambda: server.metric("vllm:prefix_cache_hits_total") == hits + 96)


def test_a_client_cannot_pose_as_a_soft_prompt(server, llama_zoo):
    prompt = random_tokens("pose", 60)
    lookalike = [0] * 40 + prompt
    digest = server.show("twin-a")["digest"]
    for salt in (None, digest, cache_salt([digest], None)):
        reply = server.complete("base", lookalike, cache_salt=salt)
        assert gap_to_peft(llama_zoo, "base", lookalike, reply["choices"][0]) <= EXACT
    reply = server.complete("twin-a", prompt)
    assert gap_to_peft(llama_zoo, "twin-a", prompt, reply["choices"][0]) <= EXACT

    body = {"model": "base", "prompt": prompt, "vllm_xargs": {STAMPS_KEY: "unknown"}}
    assert "is reserved" in server.refusal("/v1/completions", 400, **body)


@pytest.mark.parametrize("model", ["base", "twin-a"])
def test_scoring_a_prompt_twice_gives_equal_complete_results(server, model):
    prompt = random_tokens("twice", 17 + 32)
    first, second = (server.complete(model, prompt, prompt_logprobs=0) for _ in range(2))
    scores = first["choices"][0]["prompt_logprobs"]
    assert [int(next(iter(entry))) for entry in scores[1:]] == prompt[1:]
    assert second["choices"][0]["prompt_logprobs"] == scores

    params = {"prompt_logprobs": 0, "max_tokens": 1, "skip_reading_prefix_cache": False}
    raw = server.post(
        "/inference/v1/generate", model=model, token_ids=prompt, sampling_params=params
    )
    assert raw["prompt_logprobs"] == scores


def test_dropped_streams_are_aborted_and_disturb_nobody(server, llama_zoo):
    def drop(model):
        body = {"model": model, "prompt": "abc", "max_tokens": 380, "ignore_eos": True, "n": 2}
        with server.http.stream("POST", "/v1/completions", json={**body, "stream": True}) as reply:
            assert json.loads(next(reply.iter_lines()).removeprefix("data:"))["model"] == model

    generated = server.metric("vllm:generation_tokens_total")
    concurrently(drop, [("long",), ("wide+twin-a",), ("short",)])
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:generation_tokens_total") - generated < 2 * 380
    assert_parity(server, llama_zoo, ["long", "wide+twin-a", "short", "base"], seed="aborts")


@pytest.mark.parametrize("penalty", [1.8, 0.05])
@pytest.mark.parametrize("model", ["twin-a", "qv+short"])
def test_placeholders_are_not_penalised(server, llama_zoo, model, penalty):
    # Only the usual placeholder, 0, and two others may be picked, so its penalty would show.
    allowed, prompt = [0, 300, 301], random_tokens("penalty", 9)
    suppressed = [token for token in range(320) if token not in allowed]
    for start in range(6):
        tokens = prompt[start:]
        reply = server.complete(
            model, tokens, repetition_penalty=penalty, allowed_token_ids=allowed, max_tokens=4
        )
        assert reply["choices"][0]["token_ids"] == llama_zoo.generate(
            model, tokens, repetition_penalty=penalty, suppress_tokens=suppressed, max_new_tokens=4
        )


def test_token_route_applies_adapters_and_render_refuses_them(server, llama_zoo):
    prompt = random_tokens("tokens", 12)
    params = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
    reply = server.post(
        "/inference/v1/generate", model="qv+long", token_ids=prompt, sampling_params=params
    )
    expected = llama_zoo.generate("qv+long", prompt, max_new_tokens=5, min_new_tokens=5)
    assert reply["choices"][0]["token_ids"] == expected

    message = server.refusal("/v1/completions/render", 400, model="short", prompt="abc")
    assert "cannot apply 'short'" in message
    assert server.post("/v1/completions/render", model="base", prompt="abc")[0]["token_ids"]


@pytest.mark.parametrize(
    ("route", "body", "answer"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 8}, "choices"),
        ("/invocations", {"prompt": "a", "max_tokens": 8}, "choices"),
        (
            "/v1/completions",
            {"prompt": "a", "max_tokens": 4, "use_beam_search": True, "n": 2},
            "choices",
        ),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 8}, "content"),
        (
            "/inference/v1/generate",
            {"token_ids": [5], "sampling_params": {"temperature": 0}},
            "choices",
        ),
    ],
)
def test_every_route_applies_the_soft_prompt_field(server, llama_zoo, route, body, answer):
    def ask(**more):
        return server.post(route, temperature=0, **body, **more)[answer]

    sent = ask(model="base", soft_prompt=rows_of(llama_zoo, "long").tolist())
    assert sent == ask(model="long") != ask(model="base", soft_prompt=None)
