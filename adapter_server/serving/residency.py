"""Decides which adapters the workers hold: it loads each on first use, and evicts idle ones."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from itertools import filterfalse

from adapter_commons.admission.host_cache import Admission, HostCache
from adapter_commons.admission.throttle import ActiveTenants
from adapter_commons.errors import BusyError
from adapter_commons.identity.adapter import Adapter, InlinePrompt, Kind, Selection
from adapter_commons.identity.mixes import Mix
from adapter_commons.store.files import Store
from adapter_commons.worker.device_slots import SlotReport
from adapter_server.log import Incidents
from adapter_server.serving.checker import Checker
from adapter_server.serving.demand import Demand
from adapter_server.serving.mixer import Mixer
from adapter_server.serving.verifier import Verifier
from adapter_server.serving.workers import Workers

logger = logging.getLogger(__name__)
_REPORT_TIMEOUT = 2
_INLINE_PROMPTS = 256


class Tier(IntEnum):
    DISK = 0
    HOST = 1
    DEVICE = 2


class Residency:
    def __init__(self, checker: Checker, store: Store, workers: Workers) -> None:
        self._checker, self._store, self._workers = checker, store, workers
        self._max_waiting, self.rooms = checker.limits.max_waiting, checker.limits.rooms
        self.verifier, self.incidents = Verifier(checker, store, workers), Incidents(logger)
        self.active_tenants, self.demand = ActiveTenants(), Demand(self.rooms)
        mixer = Mixer(checker, store, workers, self.verifier)
        self.caches = {
            kind: HostCache(r.loaded, r.in_use, mixer, self.active_tenants)
            for kind, r in self.rooms.items()
        }
        # Requests' own soft prompts have a cache apart, so that they evict no stored adapter.
        self._inline = HostCache(_INLINE_PROMPTS, _INLINE_PROMPTS, self.verifier)
        self.slots = dict.fromkeys(self.rooms, SlotReport([]))
        self._reporting: asyncio.Task[dict[Kind, SlotReport]] | None = None

    def tier(self, adapter: Adapter) -> Tier:
        """As of the last `refresh_slots`."""
        if adapter.parts:
            return min(self.tier(part) for part in adapter.parts if part.kind in self.caches)
        if adapter.digest not in self.caches[adapter.kind]:
            return Tier.DISK
        return Tier.DEVICE if adapter.digest in self.slots[adapter.kind].digests else Tier.HOST

    async def refresh_slots(self) -> None:
        """Ask the workers what their slots hold. During a long step the last answer stands."""
        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(self._workers.slot_reports())
        # The last answer also stands if the engine has died, so that metrics keep working.
        with suppress(Exception):
            self.slots |= await asyncio.wait_for(asyncio.shield(self._reporting), _REPORT_TIMEOUT)

    def is_here(self, adapter: Adapter) -> bool:
        """Whether it can serve without a download."""
        is_loaded = adapter.digest in self.caches.get(adapter.kind, ())
        if isinstance(adapter, InlinePrompt) or is_loaded:
            return True
        return self._store.is_here(adapter.digest)

    def to_download(self, selection: Selection) -> Iterator[Adapter]:
        """A mix is merged from its LoRAs' files, even if the workers hold those LoRAs."""
        for adapter in selection.adapters:
            if not isinstance(adapter, Mix):
                yield from filterfalse(self.is_here, [adapter])
            elif not self.is_loaded(adapter):
                yield from (lora for lora in adapter.loras if not self._store.is_here(lora.digest))

    def check_queue(self, selection: Selection, tenant: str = "") -> None:
        """Each tenant has a queue of its own."""
        for adapter in selection.adapters:
            waiting = (cache := self._cache(adapter)).waiting(tenant)
            if waiting >= self._max_waiting and not cache.is_open(adapter, tenant):
                raise BusyError(
                    f"{waiting} requests already wait for room ({adapter.kind.label}); "
                    "try again shortly"
                )

    async def use(self, adapter: Adapter, tenant: str = "") -> Admission:
        return await self._cache(adapter).use(adapter, tenant)

    def has_place_for(self, adapter: Adapter) -> bool:
        """Whether `warm` would wait neither for other requests nor for a sleeping engine."""
        parts = (part for part in adapter.stored if part.kind in self.caches)
        return self._workers.awake.is_set() and all(self._cache(p).is_open(p) for p in parts)

    @property
    def is_at_rest(self) -> bool:
        """Whether the engine is awake, and no request waits for an adapter."""
        return self._workers.awake.is_set() and not self.demand.waiting_requests

    def is_loaded(self, adapter: Adapter) -> bool:
        return adapter.digest in self._cache(adapter)

    async def warm(self, adapter: Adapter, tenant: str = "") -> None:
        """Load all its parts, as a request would."""
        self._checker.check_stored(adapter)
        for part in adapter.stored:
            if not self.is_here(part):
                await self.verifier.download(part)
            if part.kind in self.caches:
                (await self.use(part, tenant)).place.close()

    async def forget(self, digest: str) -> bool:
        """Frees the workers' memory. False if a request still runs: try again later."""
        if not all([await cache.drop(digest) for cache in self.caches.values()]):
            return False
        self.verifier.forget(digest)
        return True

    def _cache(self, adapter: Adapter) -> HostCache:
        return self._inline if isinstance(adapter, InlinePrompt) else self.caches[adapter.kind]
