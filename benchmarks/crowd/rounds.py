"""Sends crowds to a server, and judges each request against its own run alone."""

import re
import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.crowd.replies import difference, send
from benchmarks.crowd.requests import DECISIONS, Request, Requests
from tests.support.parity import every_model
from tests.support.server import ONE_PROCESS
from tests.support.zoo import TIGHT_FLAGS, Zoo

CROWD = 40
# 384 tokens of KV cache, so that blocks are reused all the time and requests are preempted.
FLAGS = [*TIGHT_FLAGS, "--dtype", "float32", "--num-gpu-blocks-override", "12"]
FLAGS += ["--max-model-len", "320"]
FLAGS += ["--enable-scale-out", "--trust-request-chat-template", "--max-loras", "4"]
# A second thread only slows so small a model down.
ENV = {**ONE_PROCESS, "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Failure:
    request: Request
    # "died", "5xx" or "differs".
    kind: str
    detail: str


def add_models(server: Any, zoo: Zoo, hostile: dict[str, Path]) -> list[str]:
    """All that a request may name: every kind of adapter, pairs, and hostile values."""
    for name, folder in hostile.items():
        server.add(name, folder)
    pairs = ["rare+prefix", "rare+short", "diverged+long"] if "prefix" in zoo.prompts else []
    return [*every_model(zoo) * 2, "base", "base", *hostile, *pairs]


def requests_for(server: Any, models: list[str], seed: int) -> Requests:
    requests = Requests(server.http.get("/openapi.json").json(), models, seed)
    # vLLM lists this route for every model, but has it for a few.
    probe = Request(DECISIONS, {"state": "a", "questions": {}})
    if send(server.http, probe, "probe").status == 501:
        requests.leave_out(DECISIONS)
    return requests


def judge(server: Any, crowd: Sequence[Request], salt: str, counts: Counter[str]) -> list[Failure]:
    with ThreadPoolExecutor(len(crowd)) as pool:
        replies = list(pool.map(lambda request: send(server.http, request, salt), crowd))
    if not is_alive(server):
        engine_lines = [line for line in server.log.splitlines() if "(EngineCore" in line]
        engine_lines = [line for line in engine_lines if "File " in line or "Error" in line]
        return [Failure(crowd[0], "died", "\n".join(engine_lines[-20:]))]
    failures = []
    for request, reply in zip(crowd, replies, strict=True):
        counts.update(["requests", f"status {reply.status}", request.route])
        if reply.status >= 500:
            causes = re.findall(r"\b[\w.]*Error\b.*", server.log[-50_000:])[-3:]
            failures.append(Failure(request, "5xx", f"{reply.status} {reply.content} {causes}"))
        elif request.is_repeatable:
            counts["compared"] += 1
            if detail := difference(reply, send(server.http, request, uuid.uuid4().hex)):
                failures.append(Failure(request, "differs", detail))
    return failures


def is_alive(server: Any) -> bool:
    """An engine whose input thread has died still passes its health check."""
    probe = Request("/v1/completions", {"prompt": [5], "max_tokens": 1})
    return send(server.http, probe, "probe").status == 200
