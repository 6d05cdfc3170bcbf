"""Sends crowds to a server, and judges each request against its own run alone."""

import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.crowd.flood import flooding
from benchmarks.crowd.loud import Call
from benchmarks.crowd.replies import Reply, difference, send
from benchmarks.crowd.requests import DECISIONS, Request, Requests
from benchmarks.crowd.tenants import ADMIN_KEY, LOUD, Sources, Tenants
from tests.support.activated import activated, activated_zoo
from tests.support.embedders import PROMPTS, Embedders
from tests.support.models import byte_tokenizer
from tests.support.parity import every_model
from tests.support.server import ONE_PROCESS
from tests.support.zoo import TIGHT_FLAGS, Zoo

CROWD, _CONTEXT = 40, 320
# 384 tokens of KV cache, so that blocks are reused all the time and requests are preempted.
FLAGS = [*TIGHT_FLAGS, "--dtype", "float32", "--num-gpu-blocks-override", "12"]
FLAGS += ["--max-model-len", _CONTEXT, "--admin-key", ADMIN_KEY]
FLAGS += ["--enable-scale-out", "--trust-request-chat-template", "--max-loras", "4"]
# A second thread only slows so small a model down.
ENV = {**ONE_PROCESS, "OMP_NUM_THREADS": "1"}
_MIXES = ["0.7*wide+0.3*qv", "qv*.3 + wide*.7", "0.5*patterned", "ends+-0.5*qv+short"]
# No merge takes a table, and the other two can overflow.
_ODD_MIXES = ["0.5*table", "1e30*wide+1e30*ends", "0.5*rare+qv"]
# A kind of load from the loud tenant, and the calls of each of its clients.
Noise = tuple[str, list[list[Call]]]
QUIET: Noise = ("quiet", [])


@dataclass(frozen=True)
class Failure:
    request: Request
    # "died", "5xx", "loud 5xx" or "differs".
    kind: str
    detail: str


def _takes_images(zoo: Zoo) -> bool:
    return hasattr(zoo.reference("base").config, "vision_config")


def _readers(zoo: Zoo, hostile: dict[str, Path]) -> Sources:
    """Embedders and rerankers, some of them with hostile values."""
    bare: Sources = {
        "prefix-vectors": (zoo.prompts.get("prefix", zoo.loras["qv"]), {"pooling": "mean"}),
        "rare-vectors": (hostile["rare"], {"pooling": "mean"}),
        "rare-last": (hostile["rare"], {"pooling": "lasttoken"}),
    }
    if _takes_images(zoo):
        return bare
    made = Embedders(zoo.model, zoo.folder)
    return {
        "search": (made.add("search", prompts=PROMPTS, length=50), {}),
        "average": (made.add("average", "mean", chat=False, dense=24, prompts=PROMPTS), {}),
        "rank": (made.add_reranker("rank"), {}),
        "rank-by-head": (made.add_reranker("rank-by-head", by_tokens=False), {}),
        **bare,
    }


def _activated(zoo: Zoo) -> dict[str, Path]:
    """Activated LoRAs. One overflows, and one is invoked by a letter, and so by texts too."""
    made = activated_zoo(zoo.model, zoo.folder)
    made.add("burnt", activated(), noise=1e9)
    made.add("lettered", activated(byte_tokenizer().encode("e", add_special_tokens=False)))
    return dict(made.loras)


class Rounds:
    """On a server with `FLAGS`, whose client has the admin key."""

    def __init__(self, server: Any, zoo: Zoo, hostile: dict[str, Path], seed: int) -> None:
        invoked = _activated(zoo)
        for name, folder in (hostile | invoked).items():
            server.add(name, folder)
        pairs = ["rare+prefix", "rare+short", "diverged+long"] if "prefix" in zoo.prompts else []
        # Every kind of adapter, pairs, and hostile values.
        models = [*every_model(zoo) * 2, "base", "base", *hostile, *pairs]
        models += [*invoked, "base"] * 3
        models += _MIXES * 2 + _ODD_MIXES
        self._server = server
        readers = _readers(zoo, hostile)
        self._requests = Requests(server.http.get("/openapi.json").json(), models, [*readers], seed)
        self._requests.sends_images = _takes_images(zoo)
        folders = zoo.loras | zoo.prompts | hostile | invoked
        usual = {name: (folder, {}) for name, folder in folders.items()}
        self.tenants = Tenants(server, zoo, usual, readers, _CONTEXT, seed)
        # vLLM lists this route for every model, but has it for a few.
        if self._send(Request(DECISIONS, {"state": "a", "questions": {}}), "probe").status == 501:
            self._requests.leave_out(DECISIONS)
        self.counts: Counter[str] = Counter()
        # A calm tenant's times to its first token, by the kind of noise.
        self.waits: dict[str, list[float]] = defaultdict(list)

    def draw(self) -> list[Request]:
        return [self.tenants.assigned(self._requests.draw()) for _ in range(CROWD)]

    def judge(self, crowd: Sequence[Request], salt: str, noise: Noise = QUIET) -> list[Failure]:
        """The noise goes on while the crowd runs, and while a calm tenant then asks alone."""
        server, (kind, clients) = self._server, noise
        with flooding(server.url, self.tenants.keys[LOUD], clients) as outcomes:
            with ThreadPoolExecutor(len(crowd)) as pool:
                replies = list(pool.map(lambda request: self._send(request, salt), crowd))
            if clients and self.is_alive():
                self.waits[kind] += [self.tenants.first_token_seconds() for _ in range(3)]
        if not self.is_alive():
            engine_lines = [line for line in server.log.splitlines() if "(EngineCore" in line]
            engine_lines = [line for line in engine_lines if "File " in line or "Error" in line]
            return [Failure(crowd[0], "died", "\n".join(engine_lines[-20:]))]
        self.counts.update(f"loud status {status}" for _, status, _ in outcomes)
        failures = [
            Failure(crowd[0], "loud 5xx", f"{call} {call.body[:200]!r} {end} {self._causes()}")
            for call, status, end in outcomes
            if status >= 500
        ]
        for request, reply in zip(crowd, replies, strict=True):
            self.counts.update(["requests", f"status {reply.status}", request.route])
            if reply.status >= 500:
                detail = f"{reply.status} {reply.content} {self._causes()}"
                failures.append(Failure(request, "5xx", detail))
            elif request.is_repeatable:
                self.counts["compared"] += 1
                if differs := difference(reply, self._send(request, uuid.uuid4().hex)):
                    failures.append(Failure(request, "differs", differs))
        return failures

    def is_alive(self) -> bool:
        """An engine whose input thread has died still passes its health check."""
        probe = Request("/v1/completions", {"prompt": [5], "max_tokens": 1})
        return self._send(probe, "probe").status == 200

    def _send(self, request: Request, salt: str) -> Reply:
        return send(self._server.http, request, salt, self.tenants.keys[request.tenant])

    def _causes(self) -> list[str]:
        return re.findall(r"\b[\w.]*Error\b.*", self._server.log[-50_000:])[-3:]
