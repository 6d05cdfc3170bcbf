"""Proves at start-up that prompt adapters work on this model, runner and vLLM version.

A soft prompt made of real tokens' embeddings, and a prefix made of their keys and values, must
score a text as those tokens do.
"""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from statistics import fmean
from typing import Any

import torch
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from adapter_commons.errors import StartupError
from prompt_adapter.placeholders import PREFIX_KEY, VirtualTokens
from prompt_adapter.vllm_request import with_placeholders, without_placeholders

_PROBE_TOKENS = 8
_NEIGHBOUR_TOKENS = 128
# Limits on the mean logprob difference. Batches of different shapes round differently.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 5e-2, torch.bfloat16: 0.25}
_QUANTISED_TOLERANCE = 0.5


async def check_soft_prompts(engine: Any, slot_tokens: int) -> None:
    """Raises `StartupError` unless `engine`, vLLM's own client, passes."""
    head = _probe_tokens(engine, slot_tokens)
    probe = VirtualTokens(uuid.uuid4().hex, len(head))
    await engine.collective_rpc("load_token_embeddings", args=(probe.digest, head))
    await _compare(engine, head, probe, "soft prompt")


async def check_prefixes(engine: Any) -> None:
    head = _probe_tokens(engine, _PROBE_TOKENS)
    probe = VirtualTokens(uuid.uuid4().hex, len(head), PREFIX_KEY)
    problems = await engine.collective_rpc("start_recording_prefix")
    if not any(problems):
        await _score(engine, head, None)
        problems = await engine.collective_rpc(
            "load_recorded_prefix", args=(probe.digest, len(head))
        )
    for problem in filter(None, problems):
        raise StartupError(f"{problem}, or start with --no-enable-prefix-adapters")
    await _compare(engine, head, probe, "prefix")


def _probe_tokens(engine: Any, limit: int) -> list[int]:
    config = engine.model_config
    count = min(_PROBE_TOKENS, limit, config.max_model_len // 3)
    return [config.get_vocab_size() // 4 + 3 * step for step in range(count)]


async def _compare(engine: Any, head: list[int], probe: VirtualTokens, what: str) -> None:
    config, count = engine.model_config, len(head)
    # A trained model repeats what it has just read, so these scores hang on every row.
    tail = [*head, head[0]]
    expected = await _score(engine, head + tail, None)
    # A request that is already decoding takes the batch's first row, and the first blocks.
    length = min(_NEIGHBOUR_TOKENS, config.max_model_len - len(tail))
    async with aclosing(_submit(engine, tail, None, max_tokens=length)) as neighbour:
        await anext(neighbour)
        actual = await _score(engine, tail, probe)
    await engine.collective_rpc("drop_rows", args=(probe.digest,))

    gap = fmean(abs(a - b) for a, b in zip(actual, expected[-count:], strict=True))
    tolerance = _QUANTISED_TOLERANCE if config.quantization else _TOLERANCES[config.dtype]
    if not gap <= tolerance:
        raise StartupError(
            f"the start-up self-check failed: a {what} made of real tokens is {gap:.3g} away from "
            f"those tokens in mean logprob (limit {tolerance}), so such adapters would be "
            "answered wrongly; try without unusual engine options, or with another vLLM version"
        )


async def _score(engine: Any, tokens: list[int], virtual: VirtualTokens | None) -> list[float]:
    """The logprob of each of `tokens` but the first."""
    outputs = _submit(engine, tokens, virtual, max_tokens=1, prompt_logprobs=0)
    output = [output async for output in outputs][-1]
    output = without_placeholders(output, virtual.length if virtual else 0)
    scored = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    return [logprobs[token].logprob for token, logprobs in scored]


def _submit(
    engine: Any, tokens: list[int], virtual: VirtualTokens | None, **options: int
) -> AsyncGenerator[RequestOutput, None]:
    fresh = uuid.uuid4().hex
    prompt, params = with_placeholders(
        {"type": "token", "prompt_token_ids": tokens, "cache_salt": fresh},
        SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options),
        virtual,
        engine.model_config.max_model_len,
    )
    # Under data parallelism, an RPC returns only this rank's reply.
    outputs: AsyncGenerator[RequestOutput, None] = engine.generate(
        prompt, params, fresh, data_parallel_rank=0
    )
    return outputs
