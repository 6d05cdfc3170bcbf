"""Turns an output that would be a wrong answer, or a bare 500, into a refusal with its cause."""

import math
from functools import cached_property

from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from adapter_commons.errors import OverflowedError
from adapter_server.bridge import messages
from adapter_server.bridge.frontend.generation.params import bad_grammar, dead_end, slow_grammar


class Outcomes:
    """Of one prompt."""

    def __init__(self, params: SamplingParams) -> None:
        self._params = params

    @cached_property
    def _allowed(self) -> frozenset[int]:
        return frozenset(self._params.allowed_token_ids or ())

    def check(self, output: RequestOutput) -> None:
        for choice in output.outputs:
            reason = choice.stop_reason if choice.finish_reason == "error" else None
            if reason == messages.OVERFLOW:
                raise OverflowedError
            if reason == messages.BAD_GRAMMAR:
                raise bad_grammar()
            if reason == messages.SLOW_GRAMMAR:
                raise slow_grammar()
            # When every token is masked, the sampler takes any.
            is_stray = self._allowed and not self._allowed.issuperset(choice.token_ids)
            if reason == messages.DEAD_END or is_stray:
                raise dead_end()
        # The engine looks only at the logits that it samples from.
        for scores in filter(None, output.prompt_logprobs or ()):
            if any(math.isnan(score.logprob) for score in scores.values()):
                raise OverflowedError
