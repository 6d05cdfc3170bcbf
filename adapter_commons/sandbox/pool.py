"""Runs work whose cost a caller controls, in processes with limited time and memory.

A thread would not do: nothing can stop it, its memory is the server's, and one regular expression
or multiplication can hold the GIL for minutes. The limits guard against cost, not against code.

The processes are forked from a small one that has imported the jobs' modules. So they share its
memory, and one that a job has killed is replaced in a few milliseconds.
"""

import atexit
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import psutil

from adapter_commons.errors import OutageError, quote
from adapter_commons.sandbox.process import Order, Prepared

CPU_SECONDS = 2.0
MEMORY_BYTES = 256 * 2**20
# Jobs are limited by CPU time, which a busy machine does not use up. This is for a frozen process.
_WALL_SECONDS = 300
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# A job can bring these on itself, by overflowing the stack or by failing to allocate in C.
_CRASHES = (-signal.SIGSEGV, -signal.SIGABRT)


class JobError(Exception):
    """The message continues a sentence about the job's input: "... takes more than 2 s"."""

    def __init__(self, message: str, subject: str | None = None) -> None:
        super().__init__(message)
        # The note that the job added to its exception, to say what it was working on.
        self.subject = subject


class LimitError(JobError):
    """The job was stopped for its cost."""


class TimeLimitError(LimitError):
    """The job was stopped for its CPU time."""


class Sandbox:
    """Each running job has a process to itself. Up to `keep` of them stay for later jobs."""

    def __init__(self, keep: int, max_growth: int = 128 * 2**20) -> None:
        """A process is replaced once its jobs have left it `max_growth` bytes larger."""
        self._keep, self._max_growth = keep, max_growth
        self._forget()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forget)

    def run(
        self,
        job: str,
        *arguments: object,
        seconds: float = CPU_SECONDS,
        memory: int = MEMORY_BYTES,
        low_priority: bool = False,
    ) -> Any:
        """Blocks until the function `job`, given as "module:name", returns a JSON value.

        Importing its module, and unpickling or preparing its arguments, do not count against the
        limits.
        """
        try:
            order = Order(job, arguments, seconds, memory, self._max_growth, low_priority)
            pickled = pickle.dumps(order)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise JobError(f"is given a value that is not plain data ({quote(error)})") from error
        # A process cannot get its priority back, so such a job takes none of those that stay.
        process = (None if low_priority else self._take()) or self._fork(job, arguments)
        try:
            outcome, value, subject, is_reusable = process.ask(pickled)
        except BaseException:
            process.stop()
            raise
        if is_reusable and not low_priority and len(self._idle) < self._keep:
            self._idle.append(process)
        else:
            process.stop()
        if outcome == "time":
            raise TimeLimitError(f"takes more than {seconds:g} s of CPU time", subject)
        if outcome == "memory":
            raise LimitError(f"takes more than {memory // 2**20} MiB of memory", subject)
        if outcome == "crash":
            raise LimitError(
                f"takes more than {memory // 2**20} MiB of memory, or is nested too deeply "
                f"(it crashes with {value})"
            )
        if outcome == "error":
            raise JobError(f"fails with {value}", subject)
        return value

    def close(self) -> None:
        while process := self._take():
            process.stop()
        if self._origin:
            self._origin.stop()

    def _forget(self) -> None:
        self._idle: deque[_Process] = deque()
        self._origin: _Origin | None = None
        self._forking = threading.Lock()

    def _take(self) -> "_Process | None":
        while True:
            try:
                process = self._idle.pop()
            except IndexError:
                return None
            if process.is_alive():
                return process
            process.stop()

    def _fork(self, job: str, arguments: Sequence[object]) -> "_Process":
        shared = [each for each in arguments if isinstance(each, Prepared) and each.shared_as]
        with self._forking:
            try:
                if not (self._origin and self._origin.is_alive()):
                    self._origin = _Origin()
                return self._origin.fork(job, shared)
            except (EOFError, OSError, psutil.Error) as error:
                if self._origin:
                    self._origin.stop()
                raise OutageError(
                    f"the server cannot start a sandbox process ({error!r}); try again"
                ) from error


class _Origin:
    """Not from `multiprocessing`, which would import the user's script, or fork all of torch."""

    def __init__(self) -> None:
        module = "adapter_commons.sandbox.origin"
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={**os.environ, **_ONE_THREAD, "PYTHONPATH": import_path()},
            )

    def fork(self, job: str, shared: Sequence[Prepared]) -> "_Process":
        ours, theirs = Pipe()
        with theirs:
            self._pipe.send((job, shared))
            send_handle(self._pipe, theirs.fileno(), self._process.pid)
        if not self._pipe.poll(_WALL_SECONDS):
            raise TimeoutError
        return _Process(ours, psutil.Process(self._pipe.recv()))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


class _Process:
    def __init__(self, pipe: Connection, process: psutil.Process) -> None:
        self._pipe, self._process = pipe, process

    def ask(self, order: bytes) -> Any:
        """The reply that `process.py` describes."""
        status = None
        with suppress(EOFError, OSError):
            self._pipe.send_bytes(order)
            if self._pipe.poll(_WALL_SECONDS):
                if isinstance(reply := json.loads(self._pipe.recv_bytes()), list):
                    return reply
                status = reply
        if status == -signal.SIGVTALRM:
            return "time", None, None, False
        if status in _CRASHES:
            return "crash", signal.Signals(-status).name, None, False
        raise OutageError(f"a sandbox process gave no answer (exit status {status}); try again")

    def is_alive(self) -> bool:
        """Between jobs, all that can arrive is its exit status."""
        return not self._pipe.poll()

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._pipe.close()


def import_path() -> str:
    """Ray and scripts add folders to `sys.path`. An empty entry is the working directory."""
    return os.pathsep.join(str(entry) or os.curdir for entry in sys.path)
