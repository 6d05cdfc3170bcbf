"""Lets a worker RPC fail safely under tensor parallelism.

vLLM 0.32 to 0.35 reads the ranks' replies in order and stops at the first error. The next call, or
the next step, would then take the unread replies for its own.
"""

import logging
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from vllm.distributed import get_tp_group

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


def last_rank_raises(call: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT | None]:
    """If `call` fails on any rank, it raises on the last one alone."""

    @wraps(call)
    def agreed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ResultT | None:
        group, result, failures = get_tp_group(), None, torch.zeros(1, device="cpu")
        try:
            result = call(*args, **kwargs)
        except Exception:
            logger.exception("%s failed", call.__name__)
            failures += 1
        if group.world_size > 1:
            torch.distributed.all_reduce(failures, group=group.cpu_group)
        if failures and group.is_last_rank:
            raise RuntimeError(f"{call.__name__} failed on {int(failures)} of the ranks")
        return result

    return agreed
