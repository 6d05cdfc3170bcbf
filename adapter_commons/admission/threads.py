"""Threads at which owners, such as tenants, take turns."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")


class FairThreads:
    """Runs up to `each` jobs of an owner at a time. The next goes behind those of other owners."""

    def __init__(self, threads: int, name: str, each: int = 1) -> None:
        self._threads, self._each = ThreadPoolExecutor(threads, name), each
        self._lock = threading.Lock()
        # How many of an owner's jobs run or wait for a thread, and those that wait behind them.
        self._active: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}

    def submit(self, owner: Hashable, job: Callable[[], ResultT]) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        with self._lock:
            if self._active[owner] < self._each:
                self._active[owner] += 1
                self._threads.submit(self._run, owner, future, job)
            else:
                self._waiting.setdefault(owner, deque()).append((future, job))
        return future

    async def run(self, owner: Hashable, job: Callable[[], ResultT]) -> ResultT:
        return await asyncio.wrap_future(self.submit(owner, job))

    def close(self) -> None:
        """Drops the jobs that have not started."""
        with self._lock:
            self._waiting.clear()
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, owner: Hashable, future: Future[Any], job: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            if waiting := self._waiting.get(owner):
                self._threads.submit(self._run, owner, *waiting.popleft())
            else:
                self._waiting.pop(owner, None)
                self._active -= Counter([owner])
