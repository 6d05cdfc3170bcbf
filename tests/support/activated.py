"""Activated LoRAs that real PEFT saved, and what every runner must do with them."""

import threading

import peft
import torch
from peft.tuners.lora.variants import calculate_alora_offsets

from tests.support.parity import TOLERANCES, concurrently, gap_to_peft, random_tokens
from tests.support.zoo import Zoo

# `random_tokens` has none of them.
INVOCATION = [4, 5, 6]
# PEFT hands the offsets to a model's layers through hooks, which all threads would share.
_ONE_AT_A_TIME = threading.Lock()


def activated(invocation=INVOCATION, **options):
    options = {"r": 8, "lora_alpha": 8, "target_modules": "all-linear", **options}
    return peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=invocation, **options)


def activated_zoo(model, folder):
    zoo = Zoo(model, folder / "activated")
    zoo.add("guard", activated())
    zoo.add("judge", activated(target_modules=["k_proj", "v_proj", "lm_head"]))
    return zoo


class Invoked:
    """A zoo for `gap_to_peft`. As in PEFT's `generate`, only `prompt` can invoke an adapter."""

    def __init__(self, zoo, prompt):
        self._zoo, self._prompt = zoo, prompt

    @torch.no_grad()
    def logprobs(self, model, tokens):
        if model == "base":
            return self._zoo.logprobs(model, tokens)
        reference, later = self._zoo.reference(model), len(tokens) - len(self._prompt)
        prompt = torch.tensor([self._prompt])
        (offset,) = calculate_alora_offsets(reference.peft_config, "default", prompt)
        offsets = [offset and offset + later]
        with _ONE_AT_A_TIME:
            output = reference(input_ids=torch.tensor([tokens]), alora_offsets=offsets)
        return output.logits[0].log_softmax(-1)


def ask(server, zoo, model, prompt, dtype="float32", **options):
    """Checks the answer, and returns how many tokens came from the cache."""
    reply = server.complete(model, prompt, **{"max_tokens": 2} | options)
    gap = gap_to_peft(Invoked(zoo, prompt), model, prompt, reply["choices"][0])
    assert gap <= TOLERANCES[dtype], (model, len(prompt), gap)
    return cached_tokens(reply)


def cached_tokens(reply):
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def serve_activated(server, llama_zoo):
    zoo = activated_zoo(llama_zoo.model, llama_zoo.folder)
    for name, folder in zoo.loras.items():
        server.add(name, folder)
    return zoo


def assert_activation(server, llama_zoo, dtype="float32", *, shares=True):
    """For a server with `TIGHT_FLAGS`, whose steps have 72 tokens and whose blocks have 32."""
    zoo = serve_activated(server, llama_zoo)

    def cached(model, prompt, **options):
        return ask(server, zoo, model, prompt, dtype, **options)

    context = random_tokens("context", 72)
    question = [*INVOCATION, *random_tokens("question", 30)]
    for name in zoo.loras:
        on, off = (Invoked(zoo, p).logprobs(name, context + question) for p in (question, [7]))
        assert (on - off)[-1].abs().max() > 2 * TOLERANCES[dtype]

    # The start lies inside a block, and at the edge of a step. Two blocks lie before it.
    before = 64 * shares
    assert cached("guard", context + question) == 0
    assert cached("base", context + question) == before
    assert cached("judge", context + question) == before
    assert cached("guard", context + question) == 96
    # The same three blocks have other values if a later invocation follows, or none.
    assert cached("guard", context + question + INVOCATION) == 96 * shares
    assert cached("guard", context[:64] + question) == before
    assert cached("guard", context + INVOCATION[:2]) == 64

    # In one batch: at the first token, at a block's edge, and scored on both sides of the start.
    cases = [
        ("guard", INVOCATION, {}),
        ("judge", context[:32] + INVOCATION, {"echo": True}),
        ("base", context[:9], {}),
        ("guard", context[:5] + question[:9], {"echo": True}),
        ("judge", context[:7], {}),
    ]
    concurrently(lambda model, prompt, options: cached(model, prompt, **options), cases)
