"""Decides which adapters of one kind are in the workers' host memory."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Container, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from adapter_commons.admission.queue import AdmissionQueue
from adapter_commons.admission.throttle import ActiveTenants, LoadThrottle
from adapter_commons.identity.adapter import Adapter


class Loader(Protocol):
    """Loads and unloads take effect in the order in which they were started."""

    async def verify(self, adapter: Adapter) -> None:
        """Raise unless the stored adapter can be loaded."""

    async def load(self, adapter: Adapter) -> None: ...

    async def unload(self, adapter: Adapter) -> None: ...


@dataclass(frozen=True)
class Admission:
    # The adapter stays loaded until this is closed.
    place: ExitStack
    # How long the load took, for the one request that caused it.
    load_seconds: float | None
    # How long this request has waited for a load, whoever caused it.
    loading_seconds: float


class HostCache:
    """An LRU of `capacity` adapters, of which at most `max_in_use` are in use at a time."""

    def __init__(
        self,
        capacity: int,
        max_in_use: int,
        loader: Loader,
        active_tenants: ActiveTenants | None = None,
    ) -> None:
        assert max_in_use <= capacity, "or a load might find nothing to evict"
        self.queue = AdmissionQueue(max_in_use, spare=capacity - max_in_use)
        self._throttle, self._active_tenants = LoadThrottle(), active_tenants or ActiveTenants()
        self._capacity = capacity
        self._loader = loader
        self._loaded: OrderedDict[str, Adapter] = OrderedDict()
        self._loading: dict[str, asyncio.Task[None]] = {}
        # Loads that have been given their room. Each waits for an engine step, so they overlap.
        self._arriving = 0
        self._unloading: dict[str, asyncio.Task[None]] = {}
        # These are evicted only if all others are in use.
        self.kept: Container[str] = ()

    def __len__(self) -> int:
        return len(self._loaded)

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded)

    def __contains__(self, digest: object) -> bool:
        return digest in self._loaded

    @property
    def has_spare_room(self) -> bool:
        """Whether a load would evict nothing that is kept."""
        idle = self._idle()
        return not self.is_full or (idle is not None and idle not in self.kept)

    def waiting(self, tenant: str | None = None) -> int:
        queued = self.queue.waiting if tenant is None else self.queue.waiting_of(tenant)
        return queued + self._throttle.waiting(tenant)

    def is_open(self, digest: str, tenant: str = "") -> bool:
        """Whether a request would join no queue."""
        is_held_up = digest not in self._loaded and self._throttle.waiting(tenant)
        return not is_held_up and self.queue.is_open(digest, tenant)

    async def use(self, adapter: Adapter, tenant: str = "") -> Admission:
        """Wait for the adapter's turn, and load it."""
        if adapter.digest in self._loaded or not self._active_tenants.has_others(tenant):
            return await self._use(adapter, tenant)
        await self._throttle.enter(adapter.digest, tenant)
        load_seconds = 0.0
        try:
            admission = await self._use(adapter, tenant)
            load_seconds = admission.load_seconds or 0
            return admission
        finally:
            self._throttle.leave(adapter.digest, tenant, load_seconds)

    async def _use(self, adapter: Adapter, tenant: str) -> Admission:
        digest, load_seconds = adapter.digest, None
        await self.queue.enter(digest, tenant)
        with ExitStack() as place:
            place.callback(self.queue.leave, digest, tenant)
            started = time.monotonic()
            # A load is shared, and ends even if all who wait for it give up.
            if digest in self._loading:
                await asyncio.shield(self._loading[digest])
            elif digest not in self._loaded:
                await asyncio.shield(self._start_loading(adapter, tenant))
                load_seconds = time.monotonic() - started
            self._loaded.move_to_end(digest)
            return Admission(place.pop_all(), load_seconds, time.monotonic() - started)

    async def drop(self, digest: str) -> bool:
        """Unload the adapter if it is loaded. False if it is in use: try again later."""
        if self.queue.in_use(digest):
            return False
        if digest in self._loaded:
            await asyncio.shield(self._start_unloading(digest))
        return True

    @property
    def is_full(self) -> bool:
        return len(self._loaded) + self._arriving == self._capacity

    def _idle(self) -> str | None:
        """The one to evict."""
        idle = (digest for digest in self._loaded if not self.queue.in_use(digest))
        return min(idle, key=self.kept.__contains__, default=None)

    def _start_loading(self, adapter: Adapter, tenant: str) -> asyncio.Task[None]:
        self.queue.join(adapter.digest, tenant)
        self._loading[adapter.digest] = asyncio.create_task(self._load(adapter, tenant))
        return self._loading[adapter.digest]

    async def _load(self, adapter: Adapter, tenant: str) -> None:
        try:
            await self._loader.verify(adapter)
            if adapter.digest in self._unloading:
                await self._unloading[adapter.digest]
            await self._make_room_and_load(adapter)
        finally:
            del self._loading[adapter.digest]
            self.queue.leave(adapter.digest, tenant)

    async def _make_room_and_load(self, adapter: Adapter) -> None:
        if self.is_full and (idle := self._idle()):
            self._start_unloading(idle)
        self._arriving += 1
        try:
            # As a task, so that it starts after every unload that made room.
            await asyncio.create_task(self._loader.load(adapter))
            self._loaded[adapter.digest] = adapter
        finally:
            self._arriving -= 1

    def _start_unloading(self, digest: str) -> asyncio.Task[None]:
        task = asyncio.create_task(self._loader.unload(self._loaded.pop(digest)))
        task.add_done_callback(lambda _: self._unloading.pop(digest))
        self._unloading[digest] = task
        return task
