"""Keeps the registry and the keyring up to the catalog, which other replicas change too."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.records import Entry
from adapter_commons.errors import OutageError, StorageError
from adapter_server.lifecycle.keyring import Keyring
from adapter_server.lifecycle.registry import Registry

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
# A catalog that takes longer to answer counts as down.
_PATIENCE_SECONDS = 3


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
        self._revision = 0
        # Its own, so that neither a hung catalog nor a busy pool holds up the other.
        self._thread = ThreadPoolExecutor(1, "adapter-catalog")
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None
        self._reading_since: float | None = None
        self._failed = False

    @property
    def position(self) -> tuple[int, int]:
        """How far it has read the names, and the keys."""
        return self._revision, self.keyring.revision

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                with suppress(Exception):  # `_read` has logged it.
                    await self.sync()
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def sync(self) -> None:
        """Take in all changes made before this call. Concurrent callers share one query."""
        if self._next is None:
            self._next = asyncio.create_task(self._read())
            self._next.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._next)

    async def try_sync(self) -> None:
        """`sync`, if the catalog answers soon."""
        if not self._hangs:
            with suppress(StorageError, TimeoutError):
                await asyncio.wait_for(self.sync(), _PATIENCE_SECONDS + 0.1)

    async def take_in(self, name: str, entry: Entry | None) -> None:
        """After a change of ours. It has been made, even if the catalog cannot be read now."""
        with suppress(StorageError):
            await self.sync()
        if self._failed:
            self._apply({name: entry})

    def check_in_touch(self) -> None:
        if self._failed or self._hangs:
            raise OutageError.of("the catalog's database")

    @property
    def _hangs(self) -> bool:
        since = self._reading_since
        return since is not None and time.monotonic() - since > _PATIENCE_SECONDS

    async def _read(self) -> None:
        async with self._turn:
            self._next, self._reading_since = None, time.monotonic()
            try:
                await self._read_keys()
                revision, changes = await self._changes(self._revision)
                if revision < self._revision:
                    logger.warning("The catalog has gone back in time, and is read again")
                    revision, changes = await self._changes(0)
                    changes = dict.fromkeys(self.registry.entries) | changes
            except Exception as error:
                if not self._failed:
                    logger.error("The catalog cannot be read: %r", error.__cause__ or error)
                self._failed = True
                raise
            finally:
                self._reading_since = None
            if self._failed:
                logger.warning("The catalog can be read again")
            self._revision, self._failed = revision, False
            self._apply(changes)

    async def _read_keys(self) -> None:
        read = partial(asyncio.get_running_loop().run_in_executor, self._thread)
        revision, changes = await read(self._catalog.keys.changes, self.keyring.revision)
        if went_back := revision < self.keyring.revision:
            revision, changes = await read(self._catalog.keys.changes, 0)
        self.keyring.apply(revision, changes, is_whole=went_back)

    async def _changes(self, since: int) -> tuple[int, dict[str, Entry | None]]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._catalog.changes, since)
