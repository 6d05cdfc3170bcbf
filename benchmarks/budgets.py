"""What ordinary requests lose to the budgets for tokenizing, rendering and compiling grammars."""

import io
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory

from adapter_server.client.api import Json
from benchmarks import page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours
from tests.support.server import ASSUMED_PROOF, ROOT

# The last commit without them.
_BEFORE = "a91d3e2"
_REQUESTS, _CONCURRENCY, _SECONDS_PER_SIDE = 32, 32, 15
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
    with TemporaryDirectory() as folder:
        packed = subprocess.run(
            ["git", "archive", _BEFORE], cwd=ROOT, capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
            archive.extractall(folder, filter="data")
        # The second setting keeps the working directory off the import path.
        older = {"PYTHONPATH": folder, "PYTHONSAFEPATH": "1", **ASSUMED_PROOF}
        with Ours(env=older) as before, Ours(env=ASSUMED_PROOF) as now:
            rows = [_compare(name, before, now) for name in _LOADS]
    return [page.table(["Target", "Measured", "Result"], rows)]


def _compare(name: str, before: Ours, now: Ours) -> list[str]:
    sides = {
        "before": partial(_rate, before, *_LOADS[name]),
        "now": partial(_rate, now, *_LOADS[name]),
    }
    for warm_up in sides.values():
        warm_up()
    rates = alternate(sides, rounds=40, seconds_per_side=_SECONDS_PER_SIDE)
    ratio = rates.ratio("now", "before")
    measured = f"{ratio:.3f} ({rates['now']:.1f} requests a second against {rates['before']:.1f})"
    target = f"{name}, against the server without budgets: at least 0.98"
    return [target, measured, page.verdict(ratio >= 0.98)]


def _rate(server: Ours, route: str, fields: Json) -> float:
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
