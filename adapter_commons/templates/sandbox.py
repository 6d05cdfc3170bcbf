"""Runs work whose cost an adapter's author controls, in processes with limited time and memory.

A thread would not do: nothing can stop it, its memory is the server's, and one regular expression
or multiplication can hold the GIL for minutes. The limits guard against cost, not against code.
"""

import atexit
import json
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from multiprocessing import Pipe
from typing import Any

from adapter_commons.errors import OutageError, quote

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

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._idle: deque[_Process] = deque()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._idle.clear)

    def run(
        self, job: str, *arguments: object, seconds: float = CPU_SECONDS, memory: int = MEMORY_BYTES
    ) -> Any:
        """Blocks until the function `job`, given as "module:name", returns a JSON value.

        Importing its module and unpickling its arguments do not count against the limits.
        """
        try:
            order = pickle.dumps((job, arguments, seconds, memory))
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise JobError(f"is given a value that is not plain data ({quote(error)})") from error
        process = self._take() or _Process()
        try:
            outcome, value, subject, is_reusable = process.ask(order)
        except BaseException:
            process.stop()
            raise
        if is_reusable and len(self._idle) < self._keep:
            self._idle.append(process)
        else:
            process.stop()
        if outcome == "time":
            raise TimeLimitError(f"takes more than {seconds:g} s of CPU time", subject)
        if outcome == "memory":
            raise LimitError(f"takes more than {memory // 2**20} MiB of memory", subject)
        if outcome == "error":
            raise JobError(f"fails with {value}", subject)
        return value

    def close(self) -> None:
        while process := self._take():
            process.stop()

    def _take(self) -> "_Process | None":
        while True:
            try:
                process = self._idle.pop()
            except IndexError:
                return None
            if process.is_alive():
                return process
            process.stop()


class _Process:
    """Not from `multiprocessing`, which would import the user's script, or fork all of torch."""

    def __init__(self) -> None:
        command = [
            sys.executable,
            "-P",
            "-m",
            "adapter_commons.templates.sandbox_process",
            str(os.getpid()),
        ]
        try:
            self._pipe, theirs = Pipe()
            with theirs:
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env={**os.environ, **_ONE_THREAD, "PYTHONPATH": import_path()},
                )
        except OSError as error:
            raise OutageError(
                f"the server cannot start a sandbox process ({error.strerror}); try again"
            ) from error

    def ask(self, order: bytes) -> Any:
        """The reply that `sandbox_process` describes."""
        try:
            self._pipe.send_bytes(order)
            if self._pipe.poll(_WALL_SECONDS):
                return json.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            status = self._process.wait()
            if status == -signal.SIGVTALRM:
                return "time", None, None, False
            if status in _CRASHES:
                return "error", f"a crash ({signal.Signals(-status).name})", None, False
        raise OutageError(
            f"a sandbox process gave no answer (exit status {self._process.poll()}); try again"
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def import_path() -> str:
    """Ray and scripts add folders to `sys.path`. An empty entry is the working directory."""
    return os.pathsep.join(str(entry) or os.curdir for entry in sys.path)
