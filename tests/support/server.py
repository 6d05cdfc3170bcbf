"""The real server in a process of its own, on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "adapter_server"]
_START_TIMEOUT = 600


class Server:
    def __init__(self, flags, env=None):
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name) / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", *map(str, flags), "--port", "0"],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        self.http = httpx.Client(timeout=300, trust_env=False)

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        deadline = time.monotonic() + _START_TIMEOUT
        while not (ready := re.search(r"Serving at (\S+)/v1", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                log = self.log
                self.__exit__()
                raise AssertionError(f"the server did not start:\n{log}")
            time.sleep(0.1)
        self.url = self.http.base_url = ready[1]
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()
        print(self.log[-6000:])
        self._scratch.cleanup()

    def kill(self):
        """`kill -9` for the server and its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def post(self, route, **body):
        reply = self.http.post(route, json=body)
        assert reply.status_code == 200, f"{reply.text}\n{self.log[-4000:]}"
        return reply.json()

    def complete(self, model, prompt, **options):
        defaults = {"temperature": 0, "max_tokens": 6, "logprobs": 1, "ignore_eos": True}
        body = {"model": model, "prompt": prompt, "return_token_ids": True, **defaults, **options}
        return self.post("/v1/completions", **body)

    def refusal(self, route, status, **body):
        """The error's message, after checking its status and that the engine lives."""
        reply = self.http.post(route, json=body)
        assert reply.status_code == status, reply.text
        assert self.complete("base", [5, 6], max_tokens=1)["usage"]["completion_tokens"] == 1
        return reply.json()["error"]["message"]

    def metric(self, name):
        """The sum over all label sets."""
        pattern = rf"^{re.escape(name)}(?:\{{.*\}})? (\S+)$"
        values = re.findall(pattern, self.http.get("/metrics").text, re.MULTILINE)
        assert values, f"no metric {name}"
        return sum(map(float, values))


def run_cli(*arguments, env=None, timeout=_START_TIMEOUT):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        timeout=timeout,
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
