"""Starts a test's server from a process that has imported vLLM, which is most of a start's time."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from multiprocessing import connection

from tests.support.fork_server import READ_LATE

# Each holds about 700 MiB.
_KEPT = 4


class WarmStarts:
    """Keeps a fork server for each interpreter and environment that was used lately."""

    def __init__(self):
        self._fork_servers = {}

    def start(self, command, *, stdout, stderr, cwd, env):
        """As `Popen` with a new process group. The command is `python -m MODULE ...`."""
        python, _, *arguments = command
        early = {name: value for name, value in env.items() if name not in READ_LATE}
        key = (python, cwd, frozenset(early.items()))
        fork_server = self._fork_servers.pop(key, None) or _ForkServer(python, cwd, early)
        if len(self._fork_servers) == _KEPT:
            self._fork_servers.pop(next(iter(self._fork_servers))).close()
        process = fork_server.fork(arguments, dict(env.items() - early.items()), stdout, stderr)
        self._fork_servers[key] = fork_server
        return process

    def close(self):
        while self._fork_servers:
            self._fork_servers.popitem()[1].close()


class _ForkServer:
    def __init__(self, python, cwd, env):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [python, "-m", "tests.support.fork_server"]
            files = {"stdin": theirs, "stdout": self._log, "stderr": self._log}
            self._process = subprocess.Popen(command, cwd=cwd, env=env, **files)

    def fork(self, arguments, variables, stdout, stderr):
        ours, theirs = os.pipe()
        order = json.dumps([arguments, variables]).encode()
        socket.send_fds(self._orders, [order], [theirs, stdout.fileno(), stderr.fileno()])
        os.close(theirs)
        reports = os.fdopen(ours, "rb", buffering=0)
        if not (pid := reports.readline()):
            self._log.seek(0)
            raise AssertionError(f"the fork server has ended:\n{self._log.read()}")
        return _Forked(int(pid), reports)

    def close(self):
        """What was forked from it runs on."""
        self._orders.close()
        self._process.wait()
        self._log.close()


class _Forked:
    """The part of `Popen` that tests use."""

    def __init__(self, pid, reports):
        self.pid, self.returncode, self._reports = pid, None, reports

    def wait(self, timeout=None):
        if self.returncode is None:
            if not connection.wait([self._reports], timeout):
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
