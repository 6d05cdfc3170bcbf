"""`score_from`: prompt logprobs from one token on, with the rest of the prompt from the cache."""

from collections.abc import Callable
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from adapter_commons.errors import OverflowedError, RequestError, quote
from adapter_server.bridge.frontend.generation.fan_out import Outputs
from adapter_server.bridge.frontend.generation.token_texts import REACH, texts_at
from adapter_server.bridge.messages import with_extra_args
from adapter_server.bridge.scored_rows import first_scored_row, scoring_from_row

# The field's name. From a route or from `LLM` to the engine client, it travels in `extra_args`.
SCORE_FROM = "score_from"


def asking_for(params: SamplingParams, score_from: Any) -> SamplingParams:
    if score_from is not None:
        first = int(score_from) if isinstance(score_from, np.integer) else score_from
        params = with_extra_args(params, {SCORE_FROM: first})
    return params


def with_scored_rows(params: SamplingParams, tokens: int, virtual_tokens: int) -> SamplingParams:
    """For a prompt of `tokens` real tokens."""
    if (first := (params.extra_args or {}).get(SCORE_FROM)) is None:
        return params
    if type(first) is not int or first < 0:
        raise RequestError(f"{SCORE_FROM} is {quote(first)}; give a token's position, from 0")
    if params.prompt_logprobs is None:
        raise RequestError(
            f"{SCORE_FROM} applies to the prompt's logprobs; also give prompt_logprobs, or echo "
            "and logprobs"
        )
    if params.prompt_logprob_token_ids is not None or params.prompt_logprob_start is not None:
        raise RequestError(
            f"{SCORE_FROM} does not go with prompt_logprob_token_ids or prompt_logprob_start; "
            "leave one of them out"
        )
    if first >= tokens:
        raise RequestError(
            f"{SCORE_FROM} is {quote(first)}, but the prompt's last token is number {tokens - 1}; "
            "lower it"
        )
    # A prompt's first token has no score in any case.
    return scoring_from_row(params, virtual_tokens + first - 1) if first > 1 else params


def with_nulls(
    output: RequestOutput, prompt: list[int], scored: int, tokenizer: Any
) -> RequestOutput:
    """`output` with an entry for each token of `prompt`, of which the last are `scored`."""
    if scores := output.prompt_logprobs:
        output, first = copy(output), len(prompt) - scored
        output.prompt_logprobs = entries = [*[None] * first, *scores[len(scores) - scored :]]
        # vLLM has decoded these without the tokens before them.
        for at, entry in enumerate(entries[first : first + REACH], first):
            if entry and all(each.decoded_token is not None for each in entry.values()):
                texts = zip(entry, texts_at(tokenizer, prompt, at, list(entry)), strict=True)
                entries[at] = {id: replace(entry[id], decoded_token=text) for id, text in texts}
    return output


async def again_after_overflow(
    run: Callable[[SamplingParams], Outputs], params: SamplingParams
) -> Outputs:
    """Another request's NaN may have come with the cached blocks, so the second run reads none.

    The scheduler does that for other requests, but vLLM scores a prompt only once.
    """
    may_repeat = bool(first_scored_row(params))
    try:
        async with aclosing(run(params)) as outputs:
            async for output in outputs:
                may_repeat = False
                yield output
    except OverflowedError:
        if not may_repeat:
            raise
        async with aclosing(run(scoring_from_row(params, 0))) as outputs:
            async for output in outputs:
                yield output
