"""Brings adapters from the store into the workers on first use, and out again."""

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path

import torch
from cachetools import TTLCache

from adapter_commons.admission.host_cache import Admission, HostCache
from adapter_commons.admission.pace import Company
from adapter_commons.errors import BusyError, RefusalError, StorageError, UnavailableError
from adapter_commons.identity.adapter import Adapter, InlinePrompt, Kind, Selection
from adapter_commons.store.disk import Stamp, stamp_of
from adapter_commons.store.files import Store
from adapter_commons.store.packed import PackedCopies, PackedCopy
from adapter_commons.worker.device_slots import SlotReport
from adapter_server.kinds import read_adapter
from adapter_server.log import Incidents
from adapter_server.serving.checker import Checker
from adapter_server.serving.demand import Demand
from adapter_server.serving.templates import Templates
from adapter_server.serving.workers import Workers

logger = logging.getLogger(__name__)
_REPORT_TIMEOUT = 2
_INLINE_PROMPTS = 256
_PARALLEL_DOWNLOADS = 8
# Files that were refused are not read again for this long, unless they change.
_REFUSAL_SECONDS = 60
_TRUSTED_SECONDS = 5
# Adding the same content again replaces its files too, and that may happen during a load.
_LOAD_ATTEMPTS = 8


class Tier(IntEnum):
    DISK = 0
    HOST = 1
    DEVICE = 2


@dataclass(frozen=True)
class _Refusal:
    kind: type[RefusalError]
    message: str
    stamp: object


@dataclass(frozen=True)
class _Verified:
    # Of the files that the workers will read, from before they were verified.
    stamp: Stamp
    copy: PackedCopy | None = None


class Residency:
    def __init__(self, checker: Checker, store: Store, workers: Workers) -> None:
        self._checker, self._store, self._workers = checker, store, workers
        limits = checker.limits
        self._max_waiting = limits.max_waiting
        rooms = limits.rooms
        self.company, self.demand = Company(), Demand(rooms)
        self.caches = {
            kind: HostCache(r.loaded, r.in_use, self, self.company) for kind, r in rooms.items()
        }
        # Apart, so that they evict no stored adapter.
        self._inline = HostCache(_INLINE_PROMPTS, _INLINE_PROMPTS, self)
        self.slots = dict.fromkeys(rooms, SlotReport([]))
        self._reporting: asyncio.Task[dict[Kind, SlotReport]] | None = None
        # Digests that have passed the checks on this engine, and why others failed to load.
        self._checked: set[str] = set()
        self._outlines: set[bytes] = set()
        self._written: dict[str, tuple[object, float]] = {}
        self._failures: dict[str, str] = {}
        self._refusals: TTLCache[str, _Refusal] = TTLCache(math.inf, _REFUSAL_SECONDS)
        self.incidents = Incidents(logger)
        # Of their own, so that a bucket that hangs holds up nothing that is here.
        self._download_threads = ThreadPoolExecutor(_PARALLEL_DOWNLOADS, "adapter-download")
        self._downloads: dict[str, asyncio.Task[None]] = {}
        most_loaded = sum(room.loaded for room in rooms.values())
        self.templates = Templates(store, self.download, most_loaded)
        self.packed: PackedCopies | None = None
        # From `verify` to `load`.
        self._verified: dict[str, _Verified] = {}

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
        # Nor does a dead engine take the metrics with it.
        with suppress(Exception):
            self.slots |= await asyncio.wait_for(asyncio.shield(self._reporting), _REPORT_TIMEOUT)

    def is_here(self, adapter: Adapter) -> bool:
        """Whether it can serve without a download."""
        is_loaded = adapter.digest in self.caches.get(adapter.kind, ())
        if isinstance(adapter, InlinePrompt) or is_loaded:
            return True
        return self._store.is_here(adapter.digest)

    async def download(self, adapter: Adapter) -> None:
        """Comes before `use`, so that no slot is taken meanwhile. Concurrent callers share it."""
        digest = adapter.digest
        if digest not in self._downloads:
            task = self._downloads[digest] = asyncio.create_task(self._verify(adapter))
            task.add_done_callback(lambda _: self._downloads.pop(digest))
        await asyncio.shield(self._downloads[digest])

    async def folder_of(self, adapter: Adapter, *, is_known: bool) -> Path:
        if not (is_known and self._store.is_here(adapter.digest)):
            await self.download(adapter)
        return self._store.path(adapter.digest)

    def check_queue(self, selection: Selection, tenant: str = "") -> None:
        """Each tenant has a queue of its own."""
        for adapter in selection.adapters:
            waiting = (cache := self._cache(adapter)).waiting(tenant)
            if waiting >= self._max_waiting and not cache.is_open(adapter.digest, tenant):
                raise BusyError(
                    f"{waiting} requests already wait for room ({adapter.kind.label}); "
                    "try again shortly"
                )

    async def use(self, adapter: Adapter, tenant: str = "") -> Admission:
        return await self._cache(adapter).use(adapter, tenant)

    def has_place_for(self, adapter: Adapter) -> bool:
        """Whether `warm` would wait neither for other requests nor for a sleeping engine."""
        parts = (part for part in adapter.stored if part.kind in self.caches)
        return self._workers.awake.is_set() and all(self._cache(p).is_open(p.digest) for p in parts)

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
                await self.download(part)
            if part.kind in self.caches:
                (await self.use(part, tenant)).place.close()

    def was_written(self, digest: str) -> None:
        """From checked tensors. A load that follows at once need not read the files twice."""
        self._written[digest] = (self._store.stamp(digest), time.monotonic() + _TRUSTED_SECONDS)
        self.passed_checks(digest)

    def passed_checks(self, digest: str) -> None:
        self._checked.add(digest)
        self._failures.pop(digest, None)
        self.look_again(digest)

    def look_again(self, digest: str) -> None:
        """Another replica may have mended its files in the bucket."""
        self._refusals.pop(digest, None)

    async def forget(self, digest: str) -> bool:
        """Free the workers' memory. False if a request still runs: try again later."""
        if not all([await cache.drop(digest) for cache in self.caches.values()]):
            return False
        self._checked.discard(digest)
        self._written.pop(digest, None)
        self._failures.pop(digest, None)
        self.look_again(digest)
        return True

    def problem(self, adapter: Adapter) -> str | None:
        """Why a stored adapter cannot be served by this engine, as far as is known."""
        try:
            self._checker.check_stored(adapter)
        except RefusalError as error:
            return str(error)
        return next(filter(None, (self._failures.get(p.digest) for p in adapter.stored)), None)

    async def check_servable(self, adapter: Adapter) -> None:
        self._checker.check_stored(adapter)
        for part in adapter.stored:
            await self._verify(part)

    async def verify(self, adapter: Adapter) -> None:
        """For a load. A LoRA that was pushed just now is not packed: many serve only once."""
        if isinstance(adapter, InlinePrompt):
            return
        digest, copy = adapter.digest, None
        with self._store.hold(digest):
            is_settled = time.monotonic() > self._written.get(digest, (None, 0))[1]
            if self.packed and adapter.kind is Kind.LORA and is_settled:
                copy = await asyncio.to_thread(self.packed.find, digest)
            stamp = self._store.stamp(digest)
            await self._verify(adapter, is_packed=bool(copy and not copy.is_new))
        self._verified[digest] = _Verified(copy.stamp if copy else stamp, copy)

    async def _verify(self, adapter: Adapter, *, is_packed: bool = False) -> None:
        """An earlier run may have stored it for another dtype or other flags."""
        if isinstance(adapter, InlinePrompt):
            return
        digest, store = adapter.digest, self._store
        known, stamp = self._refusals.get(digest), store.stamp(digest)
        if known and known.stamp == stamp:
            raise known.kind(known.message)
        threads = None if store.is_here(digest) else self._download_threads
        try:
            with store.hold(digest):
                written, until = self._written.pop(digest, (None, 0))
                is_trusted = written == stamp and time.monotonic() <= until
                needs_no_files = is_packed and self._is_checked(adapter)
                if not (is_trusted or needs_no_files):
                    await asyncio.get_running_loop().run_in_executor(threads, store.verify, digest)
                if not (needs_no_files or self._is_checked(adapter)):
                    outline, base = self._outline(adapter), self._checker.base
                    await self._checker.check(partial(read_adapter, store.path(digest), base))
                    self._outlines.update([outline] if outline else [])
                # Once it is loaded, it must serve chats too without its files.
                if adapter.has_chat_template:
                    await self.templates.get(adapter)
        except StorageError:
            raise
        except RefusalError as error:
            self._failures[digest] = str(error)
            self._refusals[digest] = _Refusal(type(error), str(error), stamp)
            raise
        self.passed_checks(digest)

    def _is_checked(self, adapter: Adapter) -> bool:
        is_exempt = adapter.digest in self._checked or adapter.kind is Kind.TOKENIZER
        return is_exempt or self._outline(adapter) in self._outlines

    def _outline(self, adapter: Adapter) -> bytes | None:
        """A LoRA's values were finite when it was stored, and only float16 has a much smaller
        range. So elsewhere one check stands for all LoRAs of the same config and shapes.
        """
        if adapter.kind is Kind.LORA and self._checker.base.dtype != torch.float16:
            with suppress(OSError):
                return self._store.outline(adapter.digest)
        return None

    async def load(self, adapter: Adapter) -> None:
        """What the workers read is what was verified. Otherwise the files are verified again."""
        digest = adapter.digest
        with self._store.hold(digest):
            verified = self._verified.pop(digest, _Verified(()))
            for _ in range(_LOAD_ATTEMPTS):
                # A sleep may last for hours, and a disk's own faults change no stamp.
                if self._workers.awake.is_set() and await self._try_load(adapter, verified):
                    return
                await self._workers.awake.wait()
                verified = _Verified(self._store.stamp(digest))
                await self._verify(adapter)
        raise UnavailableError("its files in the store keep changing; try again shortly")

    async def _try_load(self, adapter: Adapter, verified: _Verified) -> bool:
        """False if the files have changed, or a packed copy failed. Then no worker holds it."""
        copy = verified.copy
        packed_file = copy.file if copy and not copy.is_new else None

        def is_unchanged() -> bool:
            if isinstance(adapter, InlinePrompt):
                return True
            now = stamp_of(packed_file) if packed_file else self._store.stamp(adapter.digest)
            return now == verified.stamp

        if not is_unchanged():
            return False
        try:
            await self._workers.load(adapter, copy)
            if not (is_right := is_unchanged()):
                await self._workers.unload(adapter)
            if self.packed and copy and copy.is_new:
                await asyncio.to_thread(self.packed.keep, copy)
        except Exception as error:  # vLLM passes a worker's error on as a plain Exception.
            if packed_file or not is_unchanged():
                return False
            raise UnavailableError("a worker could not load it; see the server's log") from error
        return is_right

    async def unload(self, adapter: Adapter) -> None:
        await self._workers.unload(adapter)

    def _cache(self, adapter: Adapter) -> HostCache:
        return self._inline if isinstance(adapter, InlinePrompt) else self.caches[adapter.kind]
