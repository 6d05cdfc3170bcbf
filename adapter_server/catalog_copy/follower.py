"""Keeps the registry and the keyring up to the catalog, which other replicas change too."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.purges import Purged
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.upgrades import NewerCatalogError
from adapter_commons.errors import OutageError, StorageError
from adapter_server.catalog_copy.keyring import Keyring
from adapter_server.catalog_copy.registry import Registry

logger = logging.getLogger(__name__)
ResultT = TypeVar("ResultT")

POLL_SECONDS = 0.5
# A catalog that takes longer to answer counts as down.
_PATIENCE_SECONDS = 3
# This many versions take under a second to read.
_READ_AT_ONCE = 50_000


class Follower:
    def __init__(
        self,
        catalog: Catalog,
        registry: Registry,
        apply: Callable[[Mapping[str, Entry | None]], None],
    ) -> None:
        """`apply` brings changes into `registry`."""
        self._catalog, self.registry, self._apply = catalog, registry, apply
        self.keyring = Keyring()
        # Each drops what it has of the purged tenants, once their names have left the registry.
        self.on_purge: list[Callable[[Purged], None]] = []
        self._revision = 0
        # Queries have their own thread, so a hung catalog and a busy pool never block each other.
        self._thread = ThreadPoolExecutor(1, "adapter-catalog")
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None
        self._reading_since: float | None = None
        # Why the last poll failed.
        self._failure: Exception | None = None
        # Until the registry is complete: the names that it has heard of, and those to fetch.
        self._early: set[str] | None = None
        self._wanted: set[str] = set()
        self._filling: asyncio.Task[None] | None = None

    @property
    def position(self) -> tuple[int, int]:
        """How far it has read the names, and the keys."""
        return self._revision, self.keyring.revision

    async def start(self, may_defer: bool) -> None:
        """If it `may_defer`, a large catalog is left to `complete`, and names come on demand."""
        self._revision, versions = await asyncio.to_thread(self._catalog.glance, _READ_AT_ONCE)
        self._early = set()
        if may_defer and versions == _READ_AT_ONCE:
            logger.info("The catalog is large. Its adapters are served, and listed once it is read")
        else:
            await self.complete()
        await self.poll()

    async def complete(self) -> None:
        """Waits until the registry has all names. Concurrent callers share one read."""
        if self._early is not None:
            if self._filling is None or self._filling.done():
                self._filling = _quiet_task(self._fill())
            await asyncio.shield(self._filling)

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                with suppress(Exception):  # `_read` has logged it.
                    await self.poll()
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def sync(self) -> None:
        """Take in all names, and all changes made before this call."""
        await self.complete()
        await self.poll()

    async def try_sync(self) -> None:
        """`sync`, but without the changes unless the catalog answers soon."""
        await self.complete()
        await self.try_poll()

    async def poll(self) -> None:
        """Take in all changes made before this call. Concurrent callers share one query."""
        if self._next is None:
            self._next = _quiet_task(self._read())
        await asyncio.shield(self._next)

    async def try_poll(self, wanted: Collection[str] = ()) -> None:
        """`poll`, if the catalog answers soon. The `wanted` names are then known, if they exist."""
        if not self._hangs:
            self._wanted.update(wanted if self._early is not None else ())
            with suppress(StorageError, TimeoutError):
                await asyncio.wait_for(self.poll(), _PATIENCE_SECONDS + 0.1)

    async def take_in(self, name: str, entry: Entry | None) -> None:
        """After a change of ours. It has been made, even if the catalog cannot be read now."""
        with suppress(StorageError):
            await self.poll()
        if self._failure:
            self._take({name: entry})

    async def take_in_again(self, name: str, entry: Entry) -> None:
        """As `take_in`, and the name is applied even if a poll has brought its change already."""
        await self.take_in(name, entry)
        if known := self.registry.entries.get(name):
            self._take({name: entry if known.is_transient else known})

    def check_in_touch(self) -> None:
        """Raises unless the keys are up to date, and files can be found in the bucket."""
        if self._hangs or (self._failure and not isinstance(self._failure, NewerCatalogError)):
            raise OutageError.of("the catalog's database")

    def check_is_current(self) -> None:
        """Raises unless a name that is unknown here is unknown to the catalog too."""
        self.check_in_touch()
        if self._failure:
            raise NewerCatalogError

    @property
    def is_in_touch(self) -> bool:
        return not (self._hangs or self._failure)

    @property
    def _hangs(self) -> bool:
        since = self._reading_since
        return since is not None and time.monotonic() - since > _PATIENCE_SECONDS

    async def _read(self) -> None:
        async with self._turn:
            self._next, self._reading_since = None, time.monotonic()
            wanted, self._wanted = self._wanted, set()
            try:
                await self._read_keys()
                revision, changes = await self._ask(self._catalog.changes, self._revision)
                if cause := await self._why_incomplete(revision):
                    logger.warning("The catalog has %s, and is read again", cause)
                    revision, changes = await self._ask(self._catalog.changes, 0)
                    changes = dict.fromkeys(self.registry.entries) | changes
                purged = await self._new_purges(revision)
                if purged:
                    changes = dict.fromkeys(filter(purged.covers, self.registry.names)) | changes
                if wanted:
                    found = await self._ask(self._catalog.histories, wanted)
                    changes |= {name: history.entry for name, history in found.items()}
            except Exception as error:
                if type(error) is not type(self._failure):
                    logger.error("The catalog cannot be read: %r", error.__cause__ or error)
                self._failure = error
                raise
            finally:
                self._reading_since = None
            if self._failure:
                logger.warning("The catalog can be read again")
            self._revision, self._failure = revision, None
            self._take(changes)
            for forget in self.on_purge if purged else ():
                forget(purged)

    async def _new_purges(self, revision: int) -> Purged:
        if revision <= self._revision:
            return Purged()
        purged = await self._ask(self._catalog.purged, self._revision)
        # The first read may bring their names yet.
        if purged and self._filling and not self._filling.done():
            await asyncio.shield(self._filling)
        return purged

    async def _why_incomplete(self, revision: int) -> str | None:
        """Why the changes up to the catalog's `revision` would not bring the registry up to it."""
        if revision <= self._revision:
            return "gone back in time" if revision < self._revision else None
        has_missed = await self._ask(self._catalog.has_forgotten, self._revision)
        return "forgotten removals that are new here" if has_missed else None

    async def _read_keys(self) -> None:
        catalog, keyring = self._catalog, self.keyring
        revision, changes = await self._ask(catalog.keys.changes, keyring.revision)
        if went_back := revision < keyring.revision:
            revision, changes = await self._ask(catalog.keys.changes, 0)
        if revision != keyring.revision:
            keyring.admin_secrets = await self._ask(catalog.admin_keys.read)
            keyring.quotas = await self._ask(catalog.quotas.read)
        keyring.apply(revision, changes, is_whole=went_back)

    async def _ask(self, query: Callable[..., ResultT], *arguments: Any) -> ResultT:
        return await asyncio.get_running_loop().run_in_executor(self._thread, query, *arguments)

    async def _fill(self) -> None:
        """The read has all changes from before it began. Polls bring in those that come later."""
        entries = await asyncio.to_thread(self._catalog.entries)
        early, self._early = self._early or set(), None
        self.registry.fill_in(entries, early)
        self._apply({name: entries[name] for name in entries.released if name not in early})

    def _take(self, changes: Mapping[str, Entry | None]) -> None:
        if self._early is not None:
            self._early.update(changes)
        self._apply(changes)


def _quiet_task(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Those who wait for it get its error, and may all have left."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
