"""Shares the sandboxes among tenants, so that none waits for another's costly jobs.

Every job first gets a small budget. The few that need more start again in a second queue. In each
queue a tenant has one job at a time, which also bounds the memory that it can take at once.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypedDict, TypeVar

from adapter_commons.admission.threads import FairThreads
from adapter_commons.sandbox.pool import LimitError

ResultT = TypeVar("ResultT")


class Budget(TypedDict):
    """The options of `Sandbox.run`."""

    seconds: float
    memory: int
    low_priority: bool


QUICK = Budget(seconds=0.1, memory=32 * 2**20, low_priority=False)
# Whose adapter is being read, for the checks that run deep inside its reader.
adding_tenant: ContextVar[str] = ContextVar("adding_tenant", default="")


_quick, _slow = FairThreads(8, "sandbox-quick"), FairThreads(3, "sandbox-slow")


async def in_turn(tenant: str, job: Callable[[Budget], ResultT], full: Budget) -> ResultT:
    """`job` blocks on a sandbox. If the caller leaves, a job that has started keeps its turn."""
    try:
        return await _quick.run(tenant, lambda: job(QUICK))
    except LimitError:
        return await _slow.run(tenant, lambda: job(full))


def wait_for_turn(tenant: str, job: Callable[[Budget], ResultT], full: Budget) -> ResultT:
    """As `in_turn`, for a thread."""
    try:
        return _quick.submit(tenant, lambda: job(QUICK)).result()
    except LimitError:
        return _slow.submit(tenant, lambda: job(full)).result()
