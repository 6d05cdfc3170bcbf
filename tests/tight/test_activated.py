"""Activated LoRAs answer as PEFT's do, and share the base model's cache."""

import json

import pytest
import torch

from adapter_server.cli import main
from tests.support.activated import (
    INVOCATION,
    Invoked,
    activated,
    ask,
    assert_activation,
    serve_activated,
)
from tests.support.parity import TOLERANCES, concurrently, random_tokens
from tests.support.scoring import score
from tests.support.server import as_prompt_embeds, wait_until
from tests.support.tensors import embeds_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COMPLETIONS, HEADER = "/v1/completions", "X-Adapter-Activated"
CONTEXT = random_tokens("activated", 70)


@pytest.fixture(scope="module")
def zoo(server, llama_zoo):
    return serve_activated(server, llama_zoo)


def test_starts_and_shared_blocks(server, llama_zoo):
    assert_activation(server, llama_zoo)


def test_an_invocation_that_is_generated_changes_nothing(server, zoo):
    prompt = random_tokens("generated", 9)
    first, *later = zoo.generate("base", prompt, max_new_tokens=6)
    assert first not in prompt
    server.add("late", zoo.add("late", activated([first])))
    for given in (prompt, [*prompt, first]):
        tokens = server.complete("late", given, max_tokens=5)["choices"][0]["token_ids"]
        assert tokens == zoo.generate("late", given, max_new_tokens=5)
        assert (tokens == [first, *later][len(given) - 9 :][:5]) == (given == prompt)


def test_preemption(server, zoo):
    before = server.metric("vllm:num_preemptions_total")
    cases = [
        (model, random_tokens(at % 3, 20 + 11 * at) + INVOCATION)
        for at, model in enumerate(["guard", "judge", "base"] * 3)
    ]
    concurrently(lambda model, prompt: ask(server, zoo, model, prompt, max_tokens=90), cases)
    wait_until(lambda: server.metric("vllm:num_preemptions_total") > before)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("biased", {"lora_bias": True}),
        ("new-rows", {"trainable_token_indices": [*INVOCATION, *CONTEXT[:3]]}),
        ("own-table", {"modules_to_save": ["embed_tokens"]}),
        ("own-head", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_what_was_saved_beside_it_acts_where_it_does_in_peft(server, zoo, name, options):
    server.add(name, zoo.add(name, activated(**options)))
    ask(server, zoo, "base", CONTEXT)
    for prompt in (CONTEXT, CONTEXT + INVOCATION + CONTEXT[:9]):
        assert ask(server, zoo, name, prompt, echo=True) == 0
        ask(server, zoo, name, prompt)
    ask(server, zoo, "base", CONTEXT)
    server.http.delete(f"/v1/adapters/{name}")


def test_scoring_from_the_base_models_blocks(server, zoo):
    prompt = [*random_tokens("judged", 70), *INVOCATION, 30, 31, 32]
    ask(server, zoo, "base", prompt)
    for first in (66, 71, 75):
        assert score(server, Invoked(zoo, prompt), "judge", prompt, first) == 64


def test_an_overflow_behind_the_start_spoils_no_shared_block(server, zoo):
    server.add("burnt", zoo.add("burnt", activated(), noise=1e9))
    prompt = random_tokens("burnt", 34) + INVOCATION

    def call(model, first):
        if model == "burnt":
            assert "overflowed" in server.refusal(COMPLETIONS, 400, model=model, prompt=prompt)
        elif first:
            score(server, Invoked(zoo, prompt), model, prompt, first)
        else:
            ask(server, zoo, model, prompt)

    server.together(call, [("burnt", 0), ("base", 0), ("guard", 0), ("base", 35), ("judge", 34)])


def test_the_reply_says_whether_it_was_activated(server, zoo):
    def said(route, model="guard", **body):
        reply = server.http.post(route, json={"model": model, **body})
        assert reply.status_code == 200, reply.text
        return reply.headers.get(HEADER)

    prompts = [INVOCATION, [9], [[9], INVOCATION]]
    found = [said(COMPLETIONS, prompt=prompt, max_tokens=1) for prompt in prompts]
    assert found == ["true", "false", "partly"]
    assert said(COMPLETIONS, "wide", prompt=INVOCATION, max_tokens=1) is None
    rows = as_prompt_embeds(embeds_of(zoo, INVOCATION))
    assert said(COMPLETIONS, prompt_embeds=rows, max_tokens=1) == "false"
    assert (
        said("/inference/v1/generate", token_ids=[9], sampling_params={"max_tokens": 1}) == "false"
    )

    tokens = server.post("/tokenize", prompt="check:", add_special_tokens=False)["tokens"]
    server.add("worded", zoo.add("worded", activated(tokens)))
    for text, expected in (("So check: it", "true"), ("So check it", "false")):
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
        for route, body in [
            ("/v1/chat/completions", chat),
            ("/v1/messages", chat),
            ("/v1/responses", {"input": text, "max_output_tokens": 1}),
        ]:
            for stream in (False, True):
                assert said(route, "worded", **body, stream=stream) == expected, (route, stream)


def test_activations(server, zoo):
    for prompt in (CONTEXT + CONTEXT[:9] + INVOCATION + [9], CONTEXT):
        found = server.post("/v1/activations", model="guard", prompt=prompt, layers=[0])
        with torch.no_grad():
            output = zoo.reference("guard")(torch.tensor([prompt]), output_hidden_states=True)
        served = torch.tensor(found["layers"]["0"]["hidden_states"])
        assert (served - output.hidden_states[1][0]).abs().max() <= TOLERANCES["float32"]


def test_what_peft_cannot_do_with_one_is_refused(server, zoo):
    def refusal(model, **body):
        return server.refusal(COMPLETIONS, 400, model=model, prompt=INVOCATION, **body)

    assert "no beam search" in refusal("guard", use_beam_search=True, n=2)
    assert "behind a soft prompt or a prefix" in refusal("guard+prefix")
    assert "behind a soft prompt or a prefix" in refusal("guard", soft_prompt=[[0.0] * 128])
    for body, words in [
        ({"merge": {"guard": 1, "wide": 1}}, "it is activated"),
        ({"compose": ["guard", "short"]}, "behind a soft prompt"),
    ]:
        reply = server.http.put("/v1/adapters/combined", json=body)
        assert (reply.status_code, words in reply.text) == (400, True), reply.text


def test_verify_invokes_it(server, zoo, capsys):
    assert server.show("guard")["invocation_tokens"] == INVOCATION
    command = ["verify", "guard", "--url", server.url, "--json", "--source"]
    main([*command, str(zoo.loras["guard"])])
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert report["mean_difference_to_base"] > 0.01
    with pytest.raises(SystemExit):
        main([*command, str(zoo.loras["judge"])])
