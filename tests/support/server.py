"""The real server in a process of its own, on loopback."""

import base64
import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import httpx
import psutil
import torch

from tests.support.connections import PoolPerThread
from tests.support.warm_starts import WarmStarts

ROOT = Path(__file__).parents[2]
# The worker runs inside the engine's process, as on one GPU, and the start can be a warm one.
# The engine gets its head start only if vLLM has no library left to preload for that worker.
_OPENMP = ":".join(map(str, Path(torch.__file__).parent.glob("lib/libgomp*.so*")))
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "LD_PRELOAD": _OPENMP}
# The server skips its proof. For a rig, whose interpreter is slow, and for workers that report or
# break what they do, which the miniature's would too.
ASSUMED_PROOF = {"TESTS_ASSUME_PROOF": "1"}
# A variable that names another interpreter for the server.
PYTHON = "TESTS_PYTHON"
# A variable that names a module which changes something and then runs the command.
MODULE = "TESTS_MODULE"
# For a test that needs packed copies, which a server does not make on a disk that is nearly full.
NO_RESERVE = {MODULE: "tests.support.no_reserve"}
# It has the routes that pause the engine.
CAN_PAUSE = {"VLLM_SERVER_DEV_MODE": "1"}
# Ample for a tiny model. Clearing the default's 2 GiB takes seconds of each start.
SMALL_CACHE = ("--kv-cache-memory-bytes", "128M")
# httpx reuses an idle connection for five seconds. By default, vLLM closes it just then.
_PATIENT = {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "60"}
_START_TIMEOUT = 600
_ADDING_UP = ("--prompt-adapters", "--lora-modules", "--adapter-roots", "--config", "--middleware")
_GREEDY = {
    "temperature": 0,
    "max_tokens": 6,
    "ignore_eos": True,
    "logprobs": 1,
    "return_token_ids": True,
}
_warm_starts = None


@contextlib.contextmanager
def starting_warm():
    """For a run of pytest. The benchmarks use `Server` too, and all their starts are cold."""
    global _warm_starts
    with contextlib.closing(WarmStarts()) as _warm_starts:
        yield
    _warm_starts = None


def _start(command, env, stdout, stderr, *, cold=False):
    """In a process group of its own."""
    options = {"stdout": stdout, "stderr": stderr, "cwd": ROOT, "env": env}
    if not _warm_starts:
        return subprocess.Popen(command, start_new_session=True, **options)
    # A worker in a process of its own needs variables that count only at a program's start.
    if command[3:4] == ["serve"] and ONE_PROCESS.items() <= env.items() and not cold:
        return _warm_starts.start(command, **options)
    # Linux shares the cores evenly between sessions, so in a new one the server would not go
    # before the tests that run beside it under `nice`.
    return subprocess.Popen(command, process_group=0, stdin=subprocess.DEVNULL, **options)


class Server:
    # The test's own process needs a core too.
    _ENV = MappingProxyType({"VLLM_CPU_NUM_OF_RESERVED_CPU": "1"})

    def __init__(self, flags, env=None, key=None, show_log=True, cold=False):
        """With `cold`, even a server with `ONE_PROCESS` starts as a program of its own."""
        self._show_log = show_log
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name) / "log"
        self._program = _program(env or {})
        ours = {"XDG_DATA_HOME": self._scratch.name, **_PATIENT, **self._ENV}
        env = {**environment(), **ours, **(env or {})}
        with self._log.open("w") as log:
            self.process = _start(self._command(flags), env, log, log, cold=cold)
        headers = {"Authorization": f"Bearer {key}"} if key else None
        self.http = httpx.Client(timeout=300, headers=headers, transport=PoolPerThread())

    def _command(self, flags):
        return [*self._program, "serve", *_last_of_each([*map(str, flags), "--port", "0"])]

    def _ready_url(self):
        ready = re.search(r"Serving at (\S+)/v1", self.log)
        return ready and ready[1]

    @property
    def log(self):
        return self._log.read_text()

    @property
    def screen(self):
        """The log as a terminal shows it, where a progress bar is redrawn in its own line."""
        return re.sub(r"(?m)^.*\r", "", self._log.read_bytes().decode())

    def __enter__(self):
        deadline = time.monotonic() + _START_TIMEOUT
        while not (ready := self._ready_url()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                log = self.log
                self.__exit__()
                raise AssertionError(f"the server did not start:\n{log}")
            time.sleep(0.1)
        self.url = self.http.base_url = ready
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()
        if self._show_log:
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
        return self.post("/v1/completions", model=model, prompt=prompt, **_GREEDY | options)

    def upload(self, name, folder):
        files = [("files", (file.name, file.read_bytes())) for file in folder.glob("adapter_*")]
        return self.http.put(f"/v1/adapters/{name}", files=files)

    def add(self, name, folder):
        reply = self.upload(name, folder)
        assert reply.status_code == 200, f"{reply.text}\n{self.log[-4000:]}"
        return reply.json()

    def show(self, name):
        return self.http.get(f"/v1/adapters/{name}").json()

    def stored(self):
        """The digests in the default store."""
        return {
            entry.name for entry in Path(self._scratch.name).glob("adapter-server/*/adapters/*")
        }

    @contextlib.contextmanager
    def paused(self):
        """The engine takes requests but runs no step. Needs `CAN_PAUSE`."""
        self.post("/pause?mode=keep&clear_cache=false")
        try:
            yield
        finally:
            self.post("/resume")

    def together(self, call, cases):
        """Makes the calls so that their requests share the first step. Needs `CAN_PAUSE`."""
        with ThreadPoolExecutor(len(cases)) as pool:
            with self.paused():
                results = [pool.submit(call, *case) for case in cases]
                time.sleep(1)  # A paused engine does not report what waits.
            return [result.result() for result in results]

    @contextlib.contextmanager
    def stream(self, model, prompt, **options):
        """The open reply, once its headers have come."""
        body = {"model": model, "prompt": prompt, "stream": True, **_GREEDY, **options}
        with self.http.stream("POST", "/v1/completions", json=body) as reply:
            yield reply

    def refusal(self, route, status, **body):
        """The error's message, after checking its status and that the engine lives."""
        reply = self.http.post(route, json=body)
        assert reply.status_code == status, reply.text
        assert self.complete("base", [5, 6], max_tokens=1)["usage"]["completion_tokens"] == 1
        return reply.json()["error"]["message"]

    def metric(self, name):
        """The sum over all label sets, unless `name` has labels."""
        pattern = rf"^{re.escape(name)}(?:\{{.*\}})? (\S+)$"
        page = self.http.get("/metrics", headers={"Cache-Control": "no-cache"}).text
        values = re.findall(pattern, page, re.MULTILINE)
        assert values, f"no metric {name}"
        return sum(map(float, values))


def _program(env):
    is_proved = ASSUMED_PROOF.keys() <= env.keys()
    module = "tests.support.assumed_proof" if is_proved else env.get(MODULE, "adapter_server")
    return [env.get(PYTHON, sys.executable), "-m", module]


def _last_of_each(words):
    """A test may put a flag behind a shared list that has it too, which the server would refuse."""
    groups = [[]]
    for word in words:
        groups += [[]] if re.match("--?[a-z]", word) else []
        groups[-1].append(word)
    last = {}
    for at, group in enumerate(groups[1:]):
        flag = group[0].partition("=")[0].replace("--no-", "--")
        last[at if flag in _ADDING_UP else flag] = group
    return [word for group in (groups[0], *last.values()) for word in group]


def environment():
    """A test of the Python API leaves vLLM's start method behind in this process."""
    return {name: value for name, value in os.environ.items() if "MULTIPROC_METHOD" not in name}


def as_prompt_embeds(rows):
    buffer = io.BytesIO()
    torch.save(rows.detach(), buffer)
    return base64.b64encode(buffer.getvalue()).decode()


def read_choice(lines):
    """A streamed completion's lines, joined into one choice."""
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    scores = [score for chunk in chunks for score in chunk["logprobs"]["token_logprobs"]]
    tokens = [token for chunk in chunks for token in chunk["token_ids"]]
    return {"token_ids": tokens, "logprobs": {"token_logprobs": scores}}


def run_cli(*arguments, env=None, timeout=_START_TIMEOUT, cold=False):
    command = [*_program(env or {}), *map(str, arguments)]
    with (
        tempfile.TemporaryDirectory() as data_home,
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        # With a server's variables, it can share that server's warm start.
        shared = _PATIENT | Server._ENV if ONE_PROCESS.items() <= (env or {}).items() else {}
        env = {**environment(), "XDG_DATA_HOME": data_home, **shared, **(env or {})}
        process = _start(command, env, stdout, stderr, cold=cold)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def still_running(processes):
    """A container may have nobody to reap an orphan."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
