"""How a request tells the engine that only the end of its prompt is to be scored."""

from typing import Any

from adapter_server.bridge.messages import RESERVED, with_extra_args

# In `SamplingParams.extra_args`: the first position whose logits are needed. They score the next.
_KEY = f"{RESERVED}scores_from"


def scoring_from_row(params: Any, first: int) -> Any:
    """A copy of `SamplingParams`. With 0, it scores the whole prompt and reads no cache."""
    return with_extra_args(params, {_KEY: first})


def first_scored_row(params: Any) -> int:
    return int(params.extra_args.get(_KEY, 0)) if params and params.extra_args else 0
