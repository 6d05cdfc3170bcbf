"""Estimates the memory that a request's outputs take, up to the moment when its reply is built."""

from vllm.sampling_params import SamplingParams

# Bytes for each of these. Most of a logprob's are the objects that a route makes of it.
_SEQUENCE, _PROMPT_TOKEN, _NEW_TOKEN, _LOGPROB = 2048, 8, 64, 768


def reply_size(params: SamplingParams, prompt_tokens: int, new_tokens: int, vocabulary: int) -> int:
    """For `params.n` sequences that have made `new_tokens` together. Each may echo the prompt."""

    def scores(asked: int | None, chosen: list[int] | None) -> int:
        """For each token. The token's own comes with any others."""
        count = len(chosen) if chosen else vocabulary if asked == -1 else asked
        return 0 if count is None else count + 1

    of_prompt = _PROMPT_TOKEN + _LOGPROB * scores(params.prompt_logprobs, None)
    of_new = _NEW_TOKEN + _LOGPROB * scores(params.logprobs, params.logprob_token_ids)
    return int(params.n * (_SEQUENCE + prompt_tokens * of_prompt) + new_tokens * of_new)
