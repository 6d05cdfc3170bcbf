"""Threads at which tenants take turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from adapter_commons.admission.threads import FairThreads
from adapter_server.http.context import current_tenant

ResultT = TypeVar("ResultT")
# In characters. Such a job takes a few milliseconds.
SHORT = 4096
# What a number, or the place of a value in a list or an object, counts as.
_VALUE_SIZE = 4
# So many tenants can work on long texts at once.
_LONG_TENANTS = 4


class TenantThreads(Executor):
    """A tenant has up to `each` of the threads. A job runs in the context that submitted it."""

    def __init__(self, name: str, threads: int, each: int) -> None:
        self._threads = FairThreads(threads, name, each)

    def submit(self, fn: Callable[..., ResultT], /, *args: Any, **kwargs: Any) -> Future[ResultT]:
        job = partial(copy_context().run, fn, *args, **kwargs)
        return self._threads.submit(current_tenant(), job)


class TextThreads:
    """They take the place of the renderers' threads. A short job never waits for a long one."""

    def __init__(self, each: int) -> None:
        self._short = TenantThreads("short-text", each, each)
        self._long = TenantThreads("long-text", each * _LONG_TENANTS, each)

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
