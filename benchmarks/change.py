"""What a change costs: the working tree against an earlier commit, in one run."""

import io
import subprocess
import tarfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from adapter_server.bench.workload import Workload
from adapter_server.client.api import Json
from benchmarks import adapters, page
from benchmarks.duels import HEADINGS, duel
from benchmarks.servers import Ours
from tests.support.server import ROOT

# `--before` sets it.
BEFORE = "HEAD"
_TARGET, _FEWEST_ROUNDS = 0.95, 6
_REQUESTS, _CONCURRENCY = 32, 32
_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": _SCHEMA}}
_TEXT = "Name a person, and give their age."
_CHAT = {"messages": [{"role": "user", "content": _TEXT}]}
_LOADS: dict[str, tuple[str, Json]] = {
    "Text completions": ("/v1/completions", {"prompt": _TEXT}),
    "Chats": ("/v1/chat/completions", _CHAT),
    "Chats with one schema": ("/v1/chat/completions", {**_CHAT, "response_format": _FORMAT}),
}


def run() -> list[str]:
    kinds = ("lora", "soft20")
    given = {kind: [f"{n}={adapters.folder(n)}" for n in adapters.names(kind)] for kind in kinds}
    flags = ["--lora-modules", *given["lora"], "--prompt-adapters", *given["soft20"]]
    with TemporaryDirectory() as folder:
        packed = subprocess.run(
            ["git", "archive", BEFORE], cwd=ROOT, capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
            archive.extractall(folder, filter="data")
        # The second setting keeps the working directory off the import path.
        older = {"PYTHONPATH": folder, "PYTHONSAFEPATH": "1"}
        with Ours(*flags, env=older) as before, Ours(*flags) as now:
            rows = [_compare(case, measure, before, now) for case, measure in _cases().items()]
    return [page.table(["Case", "Requests per second, now / before", *HEADINGS], rows)]


def _cases() -> dict[str, Callable[[Ours], float]]:
    workloads = {
        "Base model, single stream": Workload(["base"], requests=2, concurrency=1),
        "8 LoRAs, 32 new tokens": Workload(adapters.names("lora"), requests=32),
        "8 soft prompts, 4 new tokens": Workload(
            adapters.names("soft20"), requests=32, new_tokens=4
        ),
    }
    return {
        **{case: partial(Ours.rate, workload=workload) for case, workload in workloads.items()},
        **{case: partial(_rate, *load) for case, load in _LOADS.items()},
    }


def _compare(case: str, measure: Callable[[Ours], float], before: Ours, now: Ours) -> list[str]:
    sides = (partial(measure, now), partial(measure, before))
    for warm_up in sides:
        warm_up()
    found = duel(*sides, _TARGET, _FEWEST_ROUNDS)
    rates = f"{geometric_mean(found.ours):.2f} / {geometric_mean(found.theirs):.2f}"
    return [case, rates, *found.cells]


def _rate(route: str, fields: Json, server: Ours) -> float:
    """Requests a second. They are short and share a prefix, so the model hides little."""
    body = {"model": "base", "max_tokens": 4, "temperature": 0, "ignore_eos": True, **fields}

    def send(_: int) -> None:
        reply = server.http.post(route, json=body)
        assert reply.is_success, reply.text
        assert reply.json()["usage"]["completion_tokens"] == body["max_tokens"]

    with server.thawed(), ThreadPoolExecutor(_CONCURRENCY) as pool:
        started = time.perf_counter()
        list(pool.map(send, range(_REQUESTS)))
        return _REQUESTS / (time.perf_counter() - started)
