"""Shares the sandboxes among tenants, so that none waits for another's costly jobs.

Every job first gets a small budget. The few that need more start again in a second queue. In each
queue a tenant has one job at a time, which also bounds the memory that it can take at once.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypedDict, TypeVar

from adapter_commons.templates.sandbox import LimitError

ResultT = TypeVar("ResultT")


class Budget(TypedDict):
    """The options of `Sandbox.run`."""

    seconds: float
    memory: int
    low_priority: bool


QUICK = Budget(seconds=0.1, memory=32 * 2**20, low_priority=False)
# Whose adapter is being read, for the checks that run deep inside its reader.
adding_tenant: ContextVar[str] = ContextVar("adding_tenant", default="")


class FairThreads:
    """Runs one job of each owner at a time. Owners take turns when the threads are too few."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads, self._lock = ThreadPoolExecutor(threads, name), threading.Lock()
        # An owner is in here while one of its jobs runs or waits for a thread.
        self._waiting: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}

    def submit(self, owner: Hashable, job: Callable[[], ResultT]) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        with self._lock:
            if owner not in self._waiting:
                self._threads.submit(self._run_next, owner)
            self._waiting.setdefault(owner, deque()).append((future, job))
        return future

    def _run_next(self, owner: Hashable) -> None:
        with self._lock:
            future, job = self._waiting[owner].popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            if self._waiting[owner]:
                self._threads.submit(self._run_next, owner)
            else:
                del self._waiting[owner]


_quick, _slow = FairThreads(8, "sandbox-quick"), FairThreads(3, "sandbox-slow")


async def in_turn(tenant: str, job: Callable[[Budget], ResultT], full: Budget) -> ResultT:
    """`job` blocks on a sandbox. If the caller leaves, a job that has started keeps its turn."""
    try:
        return await asyncio.wrap_future(_quick.submit(tenant, lambda: job(QUICK)))
    except LimitError:
        return await asyncio.wrap_future(_slow.submit(tenant, lambda: job(full)))


def wait_for_turn(tenant: str, job: Callable[[Budget], ResultT], full: Budget) -> ResultT:
    """As `in_turn`, for a thread."""
    try:
        return _quick.submit(tenant, lambda: job(QUICK)).result()
    except LimitError:
        return _slow.submit(tenant, lambda: job(full)).result()
