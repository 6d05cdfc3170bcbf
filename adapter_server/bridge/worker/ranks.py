"""Lets a worker RPC fail safely under tensor parallelism.

vLLM reads the ranks' replies in order and stops at the first error. The next call, or
the next step, would then take the unread replies for its own.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from vllm.distributed import get_tp_group

from adapter_server.bridge.contract import worker as patches

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


class _OtherRankError(Exception):
    """Leaves a call that has failed on another rank."""


def last_rank_raises(call: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT | None]:
    """If `call` fails on any rank, it raises on the last one alone."""

    @wraps(call)
    def agreed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ResultT | None:
        try:
            result = call(*args, **kwargs)
            _agree()
            return result
        except _OtherRankError:
            cause = "on another rank"
        except Exception as error:
            logger.exception("%s failed in a worker", call.__name__)
            cause = f"with {type(error).__name__}"
            with suppress(_OtherRankError):
                _agree(has_failed=True)
        if get_tp_group().is_last_rank:
            raise RuntimeError(f"{call.__name__} failed {cause}")
        return None

    return agreed


def in_lockstep(call: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT | None]:
    """As `last_rank_raises`, for a call that runs the model, in which ranks wait for each other."""

    @wraps(call)
    def careful(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ResultT:
        group = get_tp_group()
        with (
            patches.ALL_REDUCE.during(group, _agree_first),
            patches.ALL_GATHER.during(group, _agree_first),
        ):
            return call(*args, **kwargs)

    return last_rank_raises(careful)


def _agree_first(collective: Callable[..., ResultT], *args: object, **kwargs: object) -> ResultT:
    _agree()
    return collective(*args, **kwargs)


def _agree(*, has_failed: bool = False) -> None:
    """Every rank comes here equally often. After a failure on one, none comes again."""
    group, failures = get_tp_group(), torch.tensor([int(has_failed)], device="cpu")
    if group.world_size > 1:
        torch.distributed.all_reduce(failures, group=group.cpu_group)
    if failures:
        raise _OtherRankError
