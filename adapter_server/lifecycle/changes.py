"""Adds, rolls back, hides and removes adapters while the server runs."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from adapter_commons.catalog.records import Entry, Origin, Version
from adapter_commons.errors import AdapterError, naming_adapter, quote, reading_source
from adapter_commons.identity.adapter import Adapter, Kind, as_one
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.names import check_name
from adapter_commons.identity.options import NO_OPTIONS, Options
from adapter_commons.sources.downloads import as_folder
from adapter_commons.sources.peft_layout import TOKENIZER_FILES, hash_files, locate
from adapter_commons.sources.source import Source
from adapter_commons.store.folder import StoreFolder
from adapter_server.kinds import read_adapter
from adapter_server.lifecycle.checker import Checker
from adapter_server.lifecycle.collector import Collector
from adapter_server.lifecycle.follower import Follower
from adapter_server.lifecycle.residency import Residency

logger = logging.getLogger(__name__)
ResultT = TypeVar("ResultT")
_PARALLEL_ADDS = 4


class Changes:
    def __init__(
        self,
        folder: StoreFolder,
        checker: Checker,
        residency: Residency,
        follower: Follower,
        collector: Collector,
    ) -> None:
        self._store, self._catalog, self._checker = folder.store, folder.catalog, checker
        self._residency, self._collector = residency, collector
        self._follower, self._registry = follower, follower.registry
        # They keep the files of unlisted adapters from other servers' collection.
        self._holds: dict[str, ExitStack] = {}
        # Slow sources get threads of their own, so that they never hold up a request's load.
        self._source_threads = ThreadPoolExecutor(_PARALLEL_ADDS, "adapter-source")
        # Likewise a catalog that hangs. Writers take turns there anyway.
        self._catalog_thread = ThreadPoolExecutor(1, "adapter-change")
        self._adding = asyncio.Semaphore(_PARALLEL_ADDS)

    def close(self) -> None:
        for threads in (self._source_threads, self._catalog_thread):
            threads.shutdown(wait=False, cancel_futures=True)
        for holds in self._holds.values():
            holds.close()

    def check_name(self, name: str) -> None:
        check_name(name)
        if name in self._checker.base.served_names:
            raise AdapterError(f"{name!r} is the base model's name; choose another")

    async def add(
        self,
        name: str,
        source: Source,
        origin: Origin = Origin.API,
        *,
        options: Options = NO_OPTIONS,
        replace: bool = True,
        before_commit: Callable[[], None] = lambda: None,
    ) -> Entry:
        """On return the version is on disk and current. On an error nothing has changed.

        `before_commit` runs in a thread once the source is read, and may raise to call it off.
        """
        self.check_name(name)
        before = self._registry.entries.get(name)
        with naming_adapter(name):
            async with self._adding:
                canonical = await self._read(source, options)
                fingerprint = None
                if origin is not Origin.API and isinstance(source, Path):
                    with reading_source():
                        fingerprint = await self._in_source_thread(
                            partial(_fingerprint, source, options, canonical)
                        )
                await self._in_source_thread(before_commit)
                record = partial(
                    self._catalog.add, origin=origin, fingerprint=fingerprint, replace=replace
                )
                entry = await self._in_source_thread(partial(self._commit, name, canonical, record))
        # Flags and the watched folder give their adapters again at every start.
        if origin is not Origin.API and entry == before:
            return entry
        return await self._added(entry, origin)

    async def add_unlisted(self, name: str, source: Source) -> None:
        """Like `add`, but the catalog never hears of it, so it ends with this process."""
        holds = ExitStack()

        def hold(name: str, adapter: Adapter) -> Entry:
            for part in adapter.stored:
                holds.enter_context(self._store.hold(part.digest))
            version = Version(name, 1, adapter, Origin.API, int(time.time()))
            return Entry(version, (version,), Origin.API)

        async with self._adding:
            canonical = await self._read(source, NO_OPTIONS)
            entry = await self._in_source_thread(partial(self._commit, name, canonical, hold))
        with self._holds.get(name, ExitStack()):
            self._holds[name] = holds
        for digest in self._registry.set_unlisted(name, entry):
            self._collector.note(digest)

    async def add_made(
        self, name: str, make: Callable[[], CanonicalAdapter], stored: Sequence[Adapter] = ()
    ) -> Entry:
        """Like `add`, for what `make` computes in a thread, with parts that the caller holds."""
        async with self._adding:
            canonical = await self._checker.check(make, self._source_threads)
            record = partial(self._catalog.add, origin=Origin.API)
            entry = await self._in_source_thread(
                partial(self._commit, name, canonical, record, stored)
            )
        return await self._added(entry, Origin.API)

    async def add_stored(self, name: str, adapter: Adapter) -> Entry:
        """Like `add`, for an adapter whose files the caller holds in the store."""
        entry = await self._in_catalog_thread(partial(self._catalog.add, name, adapter, Origin.API))
        return await self._added(entry, Origin.API)

    async def rollback(self, name: str, number: int | None) -> Entry:
        """A version that this engine could not serve is refused, and the current one stays."""
        await self._follower.sync()
        target = self._registry.entry(name).rollback_target(number)
        with naming_adapter(str(target)):
            await self._residency.check_servable(target.adapter)
        entry = await self._in_catalog_thread(partial(self._catalog.rollback, name, target.number))
        logger.info("Adapter %s was rolled back to version %d", quote(name), target.number)
        await self._follower.take_in(name, entry)
        return entry

    async def remove(self, name: str, origin: Origin = Origin.API) -> None:
        """The name is gone on return. Running requests end on their version."""
        await self._follower.sync()  # So that it does not queue up for a catalog that is down.
        hidden = None if name in self._registry.entries else (await self.hidden()).get(name)
        await self._in_catalog_thread(partial(self._catalog.remove, name, origin))
        logger.info("Adapter %s was removed with all its versions", quote(name))
        for digest in hidden.digests if hidden else ():
            self._collector.note(digest)
        await self._follower.take_in(name, None)

    async def hide(self, name: str, owner: Origin) -> None:
        """For a name whose flag or watched subfolder is gone. One that the API changed stays."""
        await self._follower.sync()
        if await self._in_catalog_thread(partial(self._catalog.hide, name, owner)):
            gone = "flag" if owner is Origin.FLAG else "watched subfolder"
            logger.warning(
                "Adapter %s is no longer served, since its %s is gone. Its versions are kept until "
                "it is removed",
                *(quote(name), gone),
            )
            await self._follower.take_in(name, None)

    async def unhide(self, name: str) -> None:
        """For a flag whose source cannot be reached."""
        if entry := (await self.hidden()).get(name):
            add = partial(self._catalog.add, name, entry.current.adapter, entry.owner)
            await self._added(await self._in_catalog_thread(add), entry.owner)

    async def hidden(self) -> dict[str, Entry]:
        return await self._in_catalog_thread(self._catalog.hidden)

    async def _added(self, entry: Entry, origin: Origin) -> Entry:
        now = entry.current
        what = (quote(now.name), now.number, now.adapter.kind.label, now.adapter.digest, origin)
        # Start-up lists the adapters of flags anyway.
        if origin is not Origin.FLAG or now.number > 1:
            logger.info("Adapter %s is at version %d (%s %.12s, added by %s)", *what)
        await self._follower.take_in(now.name, entry)
        return entry

    async def _read(self, source: Source, options: Options) -> CanonicalAdapter:
        max_bytes = self._checker.limits.max_adapter_bytes
        if isinstance(source, Path):
            read = partial(read_adapter, source, self._checker.base, max_bytes, options)
            return await self._checker.check(read, self._source_threads)
        with self._store.scratch() as scratch:
            folder = await self._in_source_thread(partial(as_folder, source, scratch, max_bytes))
            return await self._read(folder, options)

    def _commit(
        self,
        name: str,
        canonical: CanonicalAdapter,
        record: Callable[[str, Adapter], Entry],
        stored: Sequence[Adapter] = (),
    ) -> Entry:
        # Until the catalog has it, the entry is an orphan that only `put`'s hold protects.
        with ExitStack() as holds:
            parts = [
                holds.enter_context(self._store.put(part, self._collector.note))
                for part in canonical.stored
            ]
            for part in parts:
                self._residency.passed_checks(part.digest)
            return record(name, as_one([*parts, *stored]))

    async def _in_source_thread(self, work: Callable[[], ResultT]) -> ResultT:
        return await asyncio.get_running_loop().run_in_executor(self._source_threads, work)

    async def _in_catalog_thread(self, work: Callable[[], ResultT]) -> ResultT:
        return await asyncio.get_running_loop().run_in_executor(self._catalog_thread, work)


def _fingerprint(source: Path, options: Options, canonical: CanonicalAdapter) -> str:
    """A copy of the base model's tokenizer is no part of it."""
    chosen, folder = options.as_text(), locate(source)
    has_tokenizer = any(part.kind is Kind.TOKENIZER for part in canonical.beside)
    return (
        hash_files(folder) + chosen + (hash_files(folder, TOKENIZER_FILES) if has_tokenizer else "")
    )
