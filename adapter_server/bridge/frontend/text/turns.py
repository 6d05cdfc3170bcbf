"""Threads at which tenants take turns."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from adapter_server.http.context import tenant_for_turns

ResultT = TypeVar("ResultT")
_Job = tuple["Future[Any]", Callable[[], Any]]
# In characters. Such a job takes a few milliseconds.
SHORT = 4096
# What a number, or the place of a value in a list or an object, counts as.
_VALUE_SIZE = 4
# So many tenants can work on long texts at once.
_LONG_TENANTS = 4


class Turns(Executor):
    """A tenant has up to `each` of the threads. A job runs in the context that submitted it."""

    def __init__(self, name: str, threads: int, each: int) -> None:
        self._threads, self._each = ThreadPoolExecutor(threads, name), each
        self._lock = threading.Lock()
        # The tenant whose last job ended longest ago comes first.
        self._waiting: dict[object, deque[_Job]] = {}
        self._running: Counter[object] = Counter()

    def submit(self, fn: Callable[..., ResultT], /, *args: Any, **kwargs: Any) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        job = partial(copy_context().run, fn, *args, **kwargs)
        with self._lock:
            self._waiting.setdefault(tenant_for_turns(), deque()).append((future, job))
        self._threads.submit(self._work)
        return future

    def _work(self) -> None:
        while taken := self._take():
            tenant, (future, job) = taken
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
            with self._lock:
                self._running -= Counter([tenant])
                if jobs := self._waiting.pop(tenant, None):
                    self._waiting[tenant] = jobs

    def _take(self) -> tuple[object, _Job] | None:
        with self._lock:
            for tenant, jobs in self._waiting.items():
                if self._running[tenant] < self._each:
                    self._running[tenant] += 1
                    if len(jobs) == 1:
                        del self._waiting[tenant]
                    return tenant, jobs.popleft()
        return None


class TextThreads:
    """They take the place of the renderers' threads. A short job never waits for a long one."""

    def __init__(self, each: int) -> None:
        self._short = Turns("short-text", each, each)
        self._long = Turns("long-text", each * _LONG_TENANTS, each)

    def submit(self, fn: Callable[..., ResultT], /, *args: Any, **kwargs: Any) -> Future[ResultT]:
        turns = self._long if is_larger((fn, args, kwargs), SHORT) else self._short
        return turns.submit(fn, *args, **kwargs)

    async def run(self, fn: Callable[..., ResultT], *args: Any) -> ResultT:
        """The texts must be among `args`."""
        return await asyncio.wrap_future(self.submit(fn, *args))


def is_larger(value: object, characters: int) -> bool:
    """Whether it holds more than so many characters. It looks no further than that."""
    unseen = [value]
    while unseen:
        value = unseen.pop()
        if isinstance(value, partial):
            value = (value.args, value.keywords)
        elif isinstance(value, BaseModel):
            value = vars(value)
        if isinstance(value, str | bytes):
            characters -= len(value)
        elif isinstance(value, list | tuple | dict):
            characters -= _VALUE_SIZE * len(value)
            if characters >= 0:
                unseen += (*value, *value.values()) if isinstance(value, dict) else value
        if characters < 0:
            return True
    return False
