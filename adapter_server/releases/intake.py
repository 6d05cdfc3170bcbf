"""Reads an adapter from its source, checks it, and puts its files into the store."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from adapter_commons.admission.throttle import LoadThrottle
from adapter_commons.catalog.records import TRANSIENT, Entry, Origin, Version
from adapter_commons.errors import reading_source
from adapter_commons.identity.adapter import Adapter, Basis, as_one
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.options import NO_OPTIONS, Options
from adapter_commons.sandbox.queues import adding_tenant
from adapter_commons.sources.downloads import fetch
from adapter_commons.sources.source import Source
from adapter_commons.store.files import Store
from adapter_server.kinds import read_adapter
from adapter_server.releases.collector import Collector
from adapter_server.releases.fingerprint import fingerprint_of
from adapter_server.serving.checker import Checker
from adapter_server.serving.residency import Residency
from adapter_server.tenants.semaphore import TenantSemaphore

ResultT = TypeVar("ResultT")
_PARALLEL_ADDS = 4


class Taken(NamedTuple):
    adapter: Adapter
    # Until a version or a draft has the files, only this keeps them.
    holds: ExitStack
    place: str
    fingerprint: str | None


class Intake:
    def __init__(
        self, store: Store, checker: Checker, residency: Residency, collector: Collector
    ) -> None:
        self._store, self._checker = store, checker
        self._residency, self._collector = residency, collector
        # Slow sources get threads of their own, so that they never hold up a request's load.
        self.threads = ThreadPoolExecutor(_PARALLEL_ADDS, "adapter-source")
        self._turns = TenantSemaphore(each=_PARALLEL_ADDS - 1, total=_PARALLEL_ADDS)
        self._throttle = LoadThrottle()

    @asynccontextmanager
    async def turn(self, tenant: str = "") -> AsyncIterator[None]:
        """Held while an adapter's tensors are in memory. No tenant gets all the turns."""
        with ExitStack() as place:
            # Reading an adapter takes cores from the engine, as a load does.
            if tenant and self._residency.active_tenants.has_others(tenant):
                await self._throttle.enter(ticket := uuid.uuid4().hex, tenant)
                started = time.monotonic()
                place.callback(
                    lambda: self._throttle.leave(ticket, tenant, time.monotonic() - started)
                )
            place.enter_context(await self._turns.take(tenant))
            place.callback(adding_tenant.reset, adding_tenant.set(tenant))
            yield

    async def take(
        self, source: Source, options: Options, tenant: str, *, needs_fingerprint: bool = False
    ) -> Taken:
        """Stores it. A folder gets a fingerprint also if it was derived from the base weights."""
        async with self.turn(tenant):
            canonical, place, is_derived = await self.read(source, options)
            fingerprint = None
            if (needs_fingerprint or is_derived) and isinstance(source, Path):
                fingerprint = await self.fingerprint(source, options, canonical)
            basis = self._checker.weights.basis(is_derived=is_derived, source=fingerprint)
            adapter, holds = await self.put(canonical, basis)
            del canonical
        return Taken(adapter, holds, place, fingerprint)

    async def read(self, source: Source, options: Options) -> tuple[CanonicalAdapter, str, bool]:
        """Also returns where it came from, and whether it was derived from the base weights."""
        max_bytes = self._checker.limits.max_adapter_bytes

        def read() -> tuple[CanonicalAdapter, set[Path]]:
            with self._checker.weights.reading() as files:
                return read_adapter(folder, self._checker.base, max_bytes, options), files

        with ExitStack() as stack:
            is_here = isinstance(source, Path)
            scratch = Path() if is_here else stack.enter_context(self._store.scratch())
            folder, place = await self.in_thread(partial(fetch, source, scratch, max_bytes))
            canonical, weight_files = await self.in_thread(partial(copy_context().run, read))
            await self._checker.check(canonical)
            return canonical, place, bool(weight_files)

    async def fingerprint(self, source: Path, options: Options, canonical: CanonicalAdapter) -> str:
        base = self._checker.base
        with reading_source():
            return await self.in_thread(partial(fingerprint_of, source, options, canonical, base))

    async def put(
        self,
        canonical: CanonicalAdapter,
        basis: Basis,
        stored: Sequence[Adapter] = (),
        *,
        durably: bool = True,
    ) -> tuple[Adapter, ExitStack]:
        """Until a version has them, only the stack keeps the files. The caller holds `stored`."""

        def put() -> tuple[Adapter, ExitStack]:
            with ExitStack() as holds:
                parts = []
                for each in canonical.stored:
                    with self._store.put(each, self._collector.note, durably=durably) as part:
                        holds.enter_context(self._store.hold(part.digest))
                    self._residency.verifier.was_written(part.digest)
                    parts.append(replace(part, basis=basis))
                return as_one([*parts, *stored]), holds.pop_all()

        return await self.in_thread(put)

    async def hold_only(self, name: str, source: Source) -> tuple[Entry, ExitStack]:
        """An entry that the catalog never hears of. Its files stay until the stack is closed."""
        async with self.turn():
            canonical, place, is_derived = await self.read(source, NO_OPTIONS)
            basis = self._checker.weights.basis(is_derived=is_derived)
            adapter, holds = await self.put(canonical, basis, durably=False)
        version = Version(name, TRANSIENT, adapter, Origin.API, int(time.time()), source=place)
        return Entry(version, (version,), Origin.API), holds

    async def in_thread(self, work: Callable[[], ResultT]) -> ResultT:
        return await asyncio.get_running_loop().run_in_executor(self.threads, work)
