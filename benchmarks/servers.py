"""Our server and stock vLLM's, on loopback. Each is frozen except while it is measured."""

import os
import signal
import socket
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import MappingProxyType

import httpx
import psutil

from adapter_server.bench.load import Result, run_load
from adapter_server.bench.workload import Workload
from adapter_server.bridge.importing import thread_defaults
from adapter_server.client.api import Connection, Json
from tests.support.models import SMOLLM
from tests.support.server import Server

_COMMON = ["--served-model-name", "base", "--dtype", "bfloat16"]


class Ours(Server):
    _ENV = MappingProxyType({})
    key: str | None = None

    def __init__(
        self, *flags: object, env: dict[str, str] | None = None, model: str = SMOLLM
    ) -> None:
        self._started = time.monotonic()
        super().__init__([model, *_COMMON, *flags], env, show_log=False)
        # With LoRAs on a CPU, stock vLLM takes many minutes for one round of embeddings.
        self.http.timeout = httpx.Timeout(1800)

    def __enter__(self) -> "Ours":
        super().__enter__()
        self.start_seconds = time.monotonic() - self._started
        self._signal(signal.SIGSTOP)
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGCONT)
        super().__exit__()

    @contextmanager
    def thawed(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._signal(signal.SIGSTOP)

    def load(self, bodies: Sequence[Json], concurrency: int) -> Result:
        with self.thawed():
            result = run_load(Connection(self.url, self.key, ""), bodies, concurrency)
        assert not result.failures, f"{result.failures}\n{self.log[-3000:]}"
        return result

    def rate(self, workload: Workload) -> float:
        return self.load(workload.bodies(), workload.concurrency).requests_per_second

    def first_token_ms(self, workload: Workload) -> float:
        """Of one request that finds nothing in the prefix cache."""
        (body,) = replace(workload, requests=1, new_tokens=1).bodies()
        return self.load([{**body, "cache_salt": uuid.uuid4().hex}], 1).first_token_ms.median

    def engine_use(self) -> tuple[float, float]:
        """The CPU seconds of the engine's processes so far, and the number of its steps."""
        with self.thawed():
            # The engine's last report may still be on its way.
            time.sleep(0.05)
            steps = self.metric("vllm:iteration_tokens_total_count")
        children = psutil.Process(self.process.pid).children(recursive=True)
        return sum(sum(child.cpu_times()[:2]) for child in children), steps

    def use_once(self, models: Sequence[str]) -> None:
        self.rate(Workload(models, requests=len(models), prompt_tokens=1, new_tokens=1))

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Stock(Ours):
    """On a CPU it gets our threads and our KV cache. Its default would take all memory."""

    def __init__(
        self, *flags: object, env: dict[str, str] | None = None, model: str = SMOLLM
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "2"}
        super().__init__(*flags, env=quiet | thread_defaults() | (env or {}), model=model)

    def _command(self, flags: Sequence[object]) -> list[str]:
        stock = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"]
        return [*stock, *map(str, flags), "--host", "127.0.0.1", "--port", str(self._port)]

    def _ready_url(self) -> str | None:
        url = f"http://127.0.0.1:{self._port}"
        if "Application startup complete" in self.log:
            with suppress(httpx.TransportError):
                return url if self.http.get(f"{url}/health").is_success else None
        return None
