"""Decides which adapters of one kind are in the workers' host memory."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from adapter_commons.admission.queue import AdmissionQueue
from adapter_commons.admission.throttle import ActiveTenants, LoadThrottle
from adapter_commons.errors import RequestError
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.mixes import Mix

# A tenant's mixes take at most this part of the slots.
_PART_FOR_MIXES = 4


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
    """An LRU of `capacity` adapters, of which at most `max_in_use` are in use at a time.

    Each new weight makes another mix. So a tenant has only a few mixes loaded, and once there is
    no free slot, its next mix takes the place of its own last one instead of another adapter's.
    """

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
        self._capacity, self._max_in_use = capacity, max_in_use
        self._max_mixes = max(max_in_use // _PART_FOR_MIXES, 1)
        # A tenant's mixes wait in its own queue first, where they hold up no stored adapter.
        self._mix_queues = defaultdict[str, AdmissionQueue](
            partial(AdmissionQueue, self._max_mixes)
        )
        # Those that are loaded, or on their way.
        self._mixes: dict[str, Mix] = {}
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
        mixes = (queue.waiting for own, queue in self._mix_queues.items() if tenant in (None, own))
        return queued + self._throttle.waiting(tenant) + sum(mixes)

    def is_open(self, adapter: Adapter, tenant: str = "") -> bool:
        """Whether a request would join no queue."""
        digest = adapter.digest
        if isinstance(adapter, Mix) and not self._mix_queues[adapter.tenant].is_open(digest):
            return False
        is_held_up = digest not in self._loaded and self._throttle.waiting(tenant)
        return not is_held_up and self.queue.is_open(digest, tenant)

    async def use(self, adapter: Adapter, tenant: str = "") -> Admission:
        """Wait for the adapter's turn, and load it."""
        if not isinstance(adapter, Mix):
            return await self._use_throttled(adapter, tenant)
        queue = self._mix_queues[adapter.tenant]
        await queue.enter(adapter.digest)
        with ExitStack() as place:
            place.callback(queue.leave, adapter.digest)
            admission = await self._use_throttled(adapter, tenant)
            place.enter_context(admission.place)
            return replace(admission, place=place.pop_all())

    async def _use_throttled(self, adapter: Adapter, tenant: str) -> Admission:
        if adapter.digest in self._loaded or not self._active_tenants.has_others(tenant):
            return await self._use(adapter, tenant)
        await self._throttle.enter(adapter.digest, tenant)
        load_seconds, started = 0.0, time.monotonic()
        try:
            admission = await self._use(adapter, tenant)
            load_seconds = admission.load_seconds or 0
            return admission
        except RequestError:  # A mix that is refused has cost a merge all the same.
            load_seconds = time.monotonic() - started
            raise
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
        """Unload the adapter, and the mixes of it. False if one is in use: try again later."""
        mixes = (d for d, mix in self._mixes.items() if any(a.digest == digest for a in mix.loras))
        digests = [digest, *mixes]
        if any(map(self.queue.in_use, digests)):
            return False
        for task in [self._start_unloading(each) for each in digests if each in self._loaded]:
            await asyncio.shield(task)
        return True

    @property
    def is_full(self) -> bool:
        return len(self._loaded) + self._arriving == self._capacity

    def _idle(self) -> str | None:
        """The one to evict."""
        idle = (digest for digest in self._loaded if not self.queue.in_use(digest))
        return min(idle, key=self.kept.__contains__, default=None)

    def _replaced_by(self, adapter: Adapter) -> str | None:
        """The one to evict for it, if any has to go."""
        if isinstance(adapter, Mix):
            own = {digest for digest, mix in self._mixes.items() if mix.tenant == adapter.tenant}
            has_free_slot = len(self._loaded) + self._arriving < self._max_in_use
            if len(own) > self._max_mixes or not has_free_slot:
                queue = self._mix_queues[adapter.tenant]
                if idle := next(
                    (d for d in self._loaded if d in own and not queue.in_use(d)), None
                ):
                    return idle
        return self._idle() if self.is_full else None

    def _start_loading(self, adapter: Adapter, tenant: str) -> asyncio.Task[None]:
        self.queue.join(adapter.digest, tenant)
        if isinstance(adapter, Mix):
            self._mixes[adapter.digest] = adapter
            self._mix_queues[adapter.tenant].join(adapter.digest)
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
            if isinstance(adapter, Mix):
                self._mix_queues[adapter.tenant].leave(adapter.digest)
                if adapter.digest not in self._loaded:
                    del self._mixes[adapter.digest]

    async def _make_room_and_load(self, adapter: Adapter) -> None:
        if idle := self._replaced_by(adapter):
            self._start_unloading(idle)
        self._arriving += 1
        try:
            # As a task, so that it starts after every unload that made room.
            await asyncio.create_task(self._loader.load(adapter))
            self._loaded[adapter.digest] = adapter
        finally:
            self._arriving -= 1

    def _start_unloading(self, digest: str) -> asyncio.Task[None]:
        self._mixes.pop(digest, None)
        task = asyncio.create_task(self._loader.unload(self._loaded.pop(digest)))
        task.add_done_callback(lambda _: self._unloading.pop(digest))
        self._unloading[digest] = task
        return task
