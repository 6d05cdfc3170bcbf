"""Lets an adapter's own temperature be over 2. Each process that decodes a request needs this."""

import math
from collections.abc import Callable
from functools import cache

from vllm.sampling_params import SamplingParams

from adapter_server.bridge.contract import frontend as patches

# vLLM's limit, which still holds for the temperature that a request gives.
MAX_TEMPERATURE = 2.0


@cache
def allow_high_temperatures() -> None:
    @patches.TEMPERATURE_LIMIT.around(SamplingParams)
    def verify(original: Callable[[SamplingParams], None], params: SamplingParams) -> None:
        given = params.temperature
        if MAX_TEMPERATURE < given < math.inf:
            params.temperature = MAX_TEMPERATURE
        try:
            original(params)
        finally:
            params.temperature = given
