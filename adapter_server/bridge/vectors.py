"""How a request asks for a pooled hidden state, and how that comes back as its `stop_reason`.

vLLM's own channel for vectors works only for requests that sample nothing.
"""

from base64 import b64decode, b64encode
from typing import Any

from adapter_server.bridge.messages import RESERVED, with_extra_args

# In `SamplingParams.extra_args`: the first position of the mean, which ends with the prompt.
_KEY = f"{RESERVED}pools_from"
_MARK = "adapter_server.vector:"


def pooling_from(params: Any, first: int, length: int) -> Any:
    """A copy of `SamplingParams`, for a prompt of `length` positions."""
    params = with_extra_args(params, {_KEY: first})
    # The cache has no hidden states, and the last position is always computed.
    if first < length - 1:
        params.skip_reading_prefix_cache = True
    return params


def first_pooled(params: Any) -> int | None:
    return params.extra_args.get(_KEY) if params and params.extra_args else None


def as_stop_reason(vector: bytes) -> str:
    return _MARK + b64encode(vector).decode()


def vector_in(choice: Any) -> bytes | None:
    """The float32 values that a `CompletionOutput` carries."""
    reason = choice.stop_reason
    is_vector = isinstance(reason, str) and reason.startswith(_MARK)
    return b64decode(reason.removeprefix(_MARK)) if is_vector else None
