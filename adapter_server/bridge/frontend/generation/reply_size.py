"""Estimates the memory that a request's outputs take, up to the moment when its reply is built."""

from vllm.sampling_params import SamplingParams

# Bytes for each of these. Most of a logprob's are the objects that a route makes of it.
_SEQUENCE, _PROMPT_TOKEN, _NEW_TOKEN, _LOGPROB = 2048, 8, 64, 768


def reply_size(
    params: SamplingParams, prompt: tuple[int, int], new_tokens: int, vocabulary: int
) -> int:
    """For `params.n` sequences that have made `new_tokens` together. Each may echo the prompt.

    `prompt` has the number of its tokens, and of those that prompt logprobs would score.
    """

    def scores(asked: int | None, chosen: list[int] | None) -> int:
        """For each token. The token's own comes with any others."""
        count = len(chosen) if chosen else vocabulary if asked == -1 else asked
        return 0 if count is None else count + 1

    tokens, scored = prompt
    # An entry that is null still has its token's text.
    nulls = 0 if params.prompt_logprobs is None else tokens - scored
    of_prompt = _PROMPT_TOKEN * tokens + _NEW_TOKEN * nulls
    of_prompt += _LOGPROB * scored * scores(params.prompt_logprobs, None)
    of_new = _NEW_TOKEN + _LOGPROB * scores(params.logprobs, params.logprob_token_ids)
    return int(params.n * (_SEQUENCE + of_prompt) + new_tokens * of_new)
