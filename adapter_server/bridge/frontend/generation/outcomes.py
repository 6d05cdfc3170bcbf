"""Turns an output that would be a wrong answer, or a bare 500, into a refusal with its cause."""

import math

from vllm.outputs import RequestOutput

from adapter_commons.errors import OverflowedError, RequestError
from adapter_server.bridge import messages
from adapter_server.bridge.frontend.grammars.trial import GRAMMAR

# By the reason with which the scheduler has ended a request.
_REFUSALS = {
    messages.BAD_GRAMMAR: f"{GRAMMAR} cannot be compiled, for example because a rule leads only "
    "to itself; correct it",
    messages.SLOW_GRAMMAR: f"{GRAMMAR} has come to take too long for each token; make it less "
    "ambiguous, or give its strings and lists smaller bounds",
    messages.DEAD_END: f"no token is left that {GRAMMAR}, allowed_token_ids, bad_words and "
    "min_tokens all allow; loosen one of them",
}


def check_output(output: RequestOutput, allowed: frozenset[int]) -> None:
    """`allowed` has the request's `allowed_token_ids`, if it gave any."""
    for choice in output.outputs:
        reason = choice.stop_reason if choice.finish_reason == "error" else None
        if reason == messages.OVERFLOW:
            raise OverflowedError
        if reason in _REFUSALS:
            raise RequestError(_REFUSALS[reason])
        # When every token is masked, the sampler takes any.
        if allowed and not allowed.issuperset(choice.token_ids):
            raise RequestError(_REFUSALS[messages.DEAD_END])
    # The engine looks only at the logits that it samples from.
    for scores in filter(None, output.prompt_logprobs or ()):
        if any(math.isnan(score.logprob) for score in scores.values()):
            raise OverflowedError
