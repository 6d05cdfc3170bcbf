"""Proves at start-up that the overlay works on this model, runner and vLLM version.

A soft prompt made of real tokens' embeddings must score a text as those tokens do.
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
from prompt_adapter.spans import VirtualPrefix
from prompt_adapter.vllm_request import with_placeholders

_PROBE_TOKENS = 8
_NEIGHBOUR_TOKENS = 128
# Limits on the mean logprob difference. Batches of different shapes round differently.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 5e-2, torch.bfloat16: 0.25}
_QUANTISED_TOLERANCE = 0.5


async def self_check(engine: Any, slot_tokens: int) -> None:
    """Raises `StartupError` unless `engine`, vLLM's own client, passes."""
    config = engine.model_config
    count = min(_PROBE_TOKENS, slot_tokens, config.max_model_len // 3)
    head = [config.get_vocab_size() // 4 + 3 * step for step in range(count)]
    # A trained model repeats what it has just read, so these scores hang on every row.
    tail = [*head, head[0]]
    probe = VirtualPrefix(f"self-check-{uuid.uuid4().hex}", count)

    await engine.collective_rpc("load_token_embeddings", args=(probe.digest, head))
    expected = await _score(engine, head + tail, None)
    # A request that is already decoding takes the batch's first row.
    length = min(_NEIGHBOUR_TOKENS, config.max_model_len - len(tail))
    async with aclosing(_submit(engine, tail, None, max_tokens=length)) as neighbour:
        await anext(neighbour)
        actual = await _score(engine, tail, probe)
    await engine.collective_rpc("drop_soft_prompt", args=(probe.digest,))

    gap = fmean(abs(a - b) for a, b in zip(actual[-count:], expected[-count:], strict=True))
    tolerance = _QUANTISED_TOLERANCE if config.quantization else _TOLERANCES[config.dtype]
    if not gap <= tolerance:
        raise StartupError(
            f"the start-up self-check failed: a soft prompt made of real tokens is {gap:.3g} away "
            f"from those tokens in mean logprob (limit {tolerance}), so soft prompts would be "
            "answered wrongly; try without unusual engine options, or with another vLLM version"
        )


async def _score(engine: Any, tokens: list[int], prefix: VirtualPrefix | None) -> list[float]:
    """The logprob of each token of the engine's prompt but the first."""
    outputs = _submit(engine, tokens, prefix, max_tokens=1, prompt_logprobs=0)
    output = [output async for output in outputs][-1]
    scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [logprobs[token].logprob for token, logprobs in scored]


def _submit(
    engine: Any, tokens: list[int], prefix: VirtualPrefix | None, **options: int
) -> AsyncGenerator[RequestOutput, None]:
    fresh = uuid.uuid4().hex
    prompt, params = with_placeholders(
        {"type": "token", "prompt_token_ids": tokens, "cache_salt": fresh},
        SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options),
        prefix,
        engine.model_config.max_model_len,
    )
    outputs: AsyncGenerator[RequestOutput, None] = engine.generate(prompt, params, fresh)
    return outputs
