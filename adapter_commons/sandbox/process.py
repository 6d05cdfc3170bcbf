"""What a sandbox process does. It runs one job after another, each within its limits.

Each reply is the JSON list `[outcome, value, subject, reusable]`.
"""

import json
import os
import pickle
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import psutil

_MAX_MESSAGE_LENGTH = 500
# Beside a busy engine, such a job gets a quarter of a core.
_LOW_PRIORITY = 5
_shared: dict[str, object] = {}


@dataclass(frozen=True)
class Prepared:
    """An argument of a job, which the function `maker` makes in the sandbox before the job."""

    maker: str
    arguments: tuple[object, ...]
    # With this name it is made once, and all processes share it for good. That holds up the other
    # jobs meanwhile, so it is for the operator's data alone.
    shared_as: str | None = None

    def value(self) -> object:
        if self.shared_as in _shared:
            return _shared[self.shared_as]
        made = resolve_name(self.maker)(*self.arguments)
        if self.shared_as:
            _shared[self.shared_as] = made
        return made


@dataclass(frozen=True)
class Order:
    job: str
    arguments: tuple[object, ...]
    seconds: float
    memory: int
    max_growth: int
    low_priority: bool


class _OutOfTime(BaseException):
    """Not an `Exception`, so that no library takes it for a fault that it can pass over."""


def serve(pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGPROF, _interrupt)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    first_size = 0
    while order_comes(pipe, parent):
        pickled = pipe.recv_bytes()
        try:
            order: Order = pickle.loads(pickled)
            given = [a.value() if isinstance(a, Prepared) else a for a in order.arguments]
        except Exception as error:  # An argument's class may exist in the parent only.
            pipe.send_bytes(json.dumps([*_failure(error), False]).encode())
            continue
        job = resolve_name(order.job)
        first_size = first_size or _size()
        if order.low_priority:
            os.nice(_LOW_PRIORITY)
        try:
            with _limited(order.seconds, order.memory):
                reply = ["done", job(*given), None]
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            reply = _failure(error)
        pipe.send_bytes(json.dumps([*reply, _size() < first_size + order.max_growth]).encode())


def order_comes(pipe: Connection, parent: int) -> bool:
    """A killed parent's end of the socket stays open if a process that it forked lives on."""
    while os.getppid() == parent:
        if pipe.poll(1):
            return True
    return False


@contextmanager
def _limited(seconds: float, memory: int) -> Iterator[None]:
    # Windows lacks it, and there the command line still imports this module.
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    wanted = _size() + memory
    is_lower = soft == resource.RLIM_INFINITY or wanted < soft
    resource.setrlimit(resource.RLIMIT_AS, (wanted if is_lower else soft, hard))
    try:
        # The first timer raises. C code may never look at it, so the second ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds * 1.25 + 0.02)
        yield
    finally:
        try:
            signal.setitimer(signal.ITIMER_PROF, 0)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _failure(error: BaseException) -> list[object]:
    subject = next(iter(getattr(error, "__notes__", ())), None)
    if isinstance(error, _OutOfTime | MemoryError):
        return ["time" if isinstance(error, _OutOfTime) else "memory", None, subject]
    return ["error", f"{type(error).__name__}: {str(error)[:_MAX_MESSAGE_LENGTH]!r}", subject]


def _size() -> int:
    return int(psutil.Process().memory_info().vms)


def _interrupt(*_: object) -> None:
    raise _OutOfTime
