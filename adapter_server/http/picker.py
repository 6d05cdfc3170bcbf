"""What the endpoint picker of llm-d and the Gateway API reads, twenty times a second."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from types import SimpleNamespace

from cachetools import LRUCache
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from adapter_commons.identity.adapter import Kind
from adapter_server.http.headers import METRICS_TYPE
from adapter_server.replies import EngineState
from adapter_server.serving.demand import MAX_MODELS
from adapter_server.serving.residency import Residency

_LORAS, _STATE = "vllm:lora_requests_info", "adapter_server_engine_state"
_ALWAYS_FRESH = (
    *("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"),
    *(_LORAS, _STATE),
)
# A client is rapid if it has scraped this often in that time. It waits for each page, and on a busy
# server a whole one takes several times its interval.
_RAPID_SCRAPES, _RAPID_SECONDS = 20, 12
_KEPT_SECONDS = 10


class PickerMetrics(Collector):
    def __init__(self, residency: Residency, engine: Callable[[], EngineState]) -> None:
        self._residency, self._engine = residency, engine
        rooms = residency.rooms
        room = rooms[Kind.SOFT_PROMPT if rooms[Kind.LORA].off else Kind.LORA]
        self._capacity = min(room.loaded, MAX_MODELS)
        self.refresh()

    def refresh(self) -> None:
        """Takes a snapshot before each scrape, since a scrape may run in a thread."""
        demand = self._residency.demand
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        loras = GaugeMetricFamily(_LORAS, "Resident and awaited values of `model`.", labels=labels)
        names = (demand.resident(self._residency.is_loaded), demand.awaited())
        loras.add_metric([str(self._capacity), *map(",".join, names)], time.time())
        state = GaugeMetricFamily(_STATE, "1 for the state that it is in.", labels=["state"])
        for each in ("running", "paused", "asleep"):
            state.add_metric([each], each == self._engine())
        self._snapshot: list[Metric] = [loras, state]

    def collect(self) -> list[Metric]:
        return self._snapshot


class Scrapes:
    """The whole page takes too long for a picker, so it gets most of it from an earlier scrape."""

    def __init__(self, picker: PickerMetrics, refresh: Callable[[], Awaitable[None]]) -> None:
        self._picker, self._refresh = picker, refresh
        self._times: LRUCache[object, deque[float]] = LRUCache(1024)
        self._fresh = REGISTRY.restricted_registry(_ALWAYS_FRESH)
        self._rest, self._rest_until = b"", 0.0
        self._renewing: asyncio.Task[None] | None = None

    async def answer(self, scope: Scope) -> Response | None:
        """None if vLLM's route is to answer."""
        if self._is_rapid(scope):
            if time.monotonic() > self._rest_until and not self._renewing:
                self._renewing = asyncio.create_task(self._renew())
            # What is left from an earlier spell of rapid scrapes is too old.
            if time.monotonic() < self._rest_until + 1:
                self._picker.refresh()
                page = generate_latest(self._fresh) + self._rest
                return Response(page, media_type=METRICS_TYPE)
        await self._refresh()
        self._picker.refresh()
        return None

    def _is_rapid(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        if scope["query_string"] or "no-cache" in headers.get("cache-control", ""):
            return False
        client = ((scope.get("client") or [""])[0], headers.get("user-agent"))
        times = self._times.setdefault(client, deque(maxlen=_RAPID_SCRAPES + 1))
        times.append(time.monotonic())
        return len(times) > _RAPID_SCRAPES and times[-1] - times[0] < _RAPID_SECONDS

    async def _renew(self) -> None:
        def others() -> Iterator[Metric]:
            return (family for family in REGISTRY.collect() if family.name not in _ALWAYS_FRESH)

        try:
            await self._refresh()
            self._rest = await asyncio.to_thread(generate_latest, SimpleNamespace(collect=others))
            self._rest_until = time.monotonic() + _KEPT_SECONDS
        finally:
            self._renewing = None
