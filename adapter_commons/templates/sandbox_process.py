"""The program of a sandbox process. It runs one job after another, each within its limits.

Its standard input is a socket. Each reply is the JSON list `[outcome, value, subject, reusable]`.
"""

import json
import os
import pickle
import resource
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import psutil

# A process that has kept this much more than its imports is replaced, so that caches stay small.
_MAX_GROWTH = 128 * 2**20
_MAX_MESSAGE_LENGTH = 500
_SELF = psutil.Process()


class _OutOfTime(BaseException):
    """Not an `Exception`, so that no library takes it for a fault that it can pass over."""


def serve(pipe: Connection, parent: int) -> None:
    first_size = 0
    while _order_comes(pipe, parent):
        order = pipe.recv_bytes()
        try:
            name, arguments, seconds, memory = pickle.loads(order)
        except Exception as error:  # An argument's class may exist in the parent only.
            pipe.send_bytes(json.dumps([*_failure(error), True]).encode())
            continue
        job = resolve_name(name)
        first_size = first_size or _size()
        try:
            with _limited(seconds, memory):
                reply = ["done", job(*arguments), None]
        except (Exception, _OutOfTime) as error:
            reply = _failure(error)
        pipe.send_bytes(json.dumps([*reply, _size() < first_size + _MAX_GROWTH]).encode())


def _order_comes(pipe: Connection, parent: int) -> bool:
    """A killed parent's end of the socket stays open if a process that it forked lives on."""
    while os.getppid() == parent:
        if pipe.poll(1):
            return True
    return False


@contextmanager
def _limited(seconds: float, memory: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    wanted = _size() + memory
    is_lower = soft == resource.RLIM_INFINITY or wanted < soft
    resource.setrlimit(resource.RLIMIT_AS, (wanted if is_lower else soft, hard))
    try:
        # The first timer raises. C code may never look at it, so the second ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds * 1.25 + 0.1)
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
    return int(_SELF.memory_info().vms)


def _interrupt(*_: object) -> None:
    raise _OutOfTime


if __name__ == "__main__":
    # Ctrl-C reaches the whole process group, and the server may still be finishing requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, _interrupt)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    with suppress(EOFError, ConnectionError):
        serve(Connection(sys.stdin.fileno()), int(sys.argv[1]))
    # Python would try to close the socket a second time.
    os._exit(0)
