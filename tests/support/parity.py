"""Compares a server's logprobs with PEFT's."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.server import wait_until

# The largest logprob difference from PEFT in float32.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1.5e-1}


def random_tokens(seed, length):
    return random.Random(seed).choices(range(10, 250), k=length)


def concurrently(call, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda case: call(*case), cases))


def gap_to_peft(zoo, model, prompt, choice, *, greedy=True):
    """The largest difference over the choice's scored tokens, echoed or generated."""
    tokens = [*prompt, *choice["token_ids"]]
    served = [value for value in choice["logprobs"]["token_logprobs"] if value is not None]
    rows = zoo.logprobs(model, tokens[:-1])[-len(served) :]
    expected = rows[range(len(served)), tokens[-len(served) :]]
    gap = (torch.tensor(served) - expected).abs().max()
    if greedy:
        # Both sides of a near tie may be off, so a token may trail PEFT's best by twice the gap.
        generated = slice(-len(choice["token_ids"]), None)
        gap = max(gap, (rows.max(-1).values - expected)[generated].max() / 2)
    return float(gap)


def assert_parity(server, zoo, models, *, dtype="float32", seed=0, **options):
    """Sends one request per entry of `models`, all at once, with prompts of mixed lengths."""
    cases = [
        (model, random_tokens(f"{seed} {at}", 4 + 13 * at % 37)) for at, model in enumerate(models)
    ]
    replies = concurrently(lambda model, prompt: server.complete(model, prompt, **options), cases)
    gaps = []
    for (model, prompt), reply in zip(cases, replies, strict=True):
        assert reply["model"] == model
        assert reply["usage"]["prompt_tokens"] == len(prompt)
        gaps.append((gap_to_peft(zoo, model, prompt, reply["choices"][0]), model))
        # Parity proves nothing unless each adapter changes the answer.
        for other in _without_one_adapter(model):
            change = zoo.logprobs(model, prompt)[-1, :256] - zoo.logprobs(other, prompt)[-1, :256]
            assert change.abs().max() > 2 * TOLERANCES[dtype], (model, other)
    print(f"largest gap to PEFT in {dtype}: {max(gaps)[0]:.2g}")
    assert all(gap <= TOLERANCES[dtype] for gap, _ in gaps), sorted(gaps, reverse=True)


def every_model(zoo):
    """The base model between adapters, each adapter, and pairs in both orders."""
    pairs = [
        f"{lora}+{prompt}" if at % 2 else f"{prompt}+{lora}"
        for at, (lora, prompt) in enumerate(zip(zoo.loras, zoo.prompts, strict=False))
    ]
    if "prefix" in zoo.prompts and "ends" in zoo.loras:
        pairs += ["wide+prefix", "cartridge+ends"]
    return [*zoo.loras, "base", *zoo.prompts, *pairs, "base"]


def assert_core_cases(server, zoo, dtype="float32"):
    """What every runner, device and architecture must get right."""
    models = every_model(zoo)
    assert_parity(server, zoo, models, dtype=dtype)
    # The same prompts again, so that steps start behind cached blocks.
    assert_parity(server, zoo, models, dtype=dtype)
    # A small cache may have evicted all of those. It keeps the blocks of a request that ran alone.
    hits = server.metric("vllm:prefix_cache_hits_total")
    model, prompt = models[-2], random_tokens("cached", 70)
    for _ in range(2):
        choice = server.complete(model, prompt)["choices"][0]
        assert gap_to_peft(zoo, model, prompt, choice) <= TOLERANCES[dtype]
    wait_until(lambda: server.metric("vllm:prefix_cache_hits_total") > hits)
    assert_parity(server, zoo, models, dtype=dtype, seed=1, echo=True, max_tokens=2)


def assert_preemption(server, zoo, dtype="float32"):
    """For a server with 20 blocks of 32 tokens: too few for these requests to finish together."""
    before = server.metric("vllm:num_preemptions_total")
    lora = "wide+" if zoo.loras else ""
    models = ["long", "twin-a", f"{lora}long", "twin-b", "base", f"{lora}twin-a", "p-tuned", "long"]
    models += ["prefix", f"{lora}cartridge"] if "prefix" in zoo.prompts else []
    assert_parity(server, zoo, models, dtype=dtype, seed="preempt", max_tokens=100)
    wait_until(lambda: server.metric("vllm:num_preemptions_total") > before)


def _without_one_adapter(model):
    if model == "base":
        return []
    return model.split("+") if "+" in model else ["base"]
