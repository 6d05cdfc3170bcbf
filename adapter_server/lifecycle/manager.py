"""Puts the three jobs together: changing adapters, leasing them, and collecting them."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from adapter_commons.catalog.records import Entry
from adapter_commons.store.folder import StoreFolder
from adapter_server.lifecycle.changes import Changes
from adapter_server.lifecycle.checker import Checker
from adapter_server.lifecycle.collector import Collector
from adapter_server.lifecycle.follower import Follower
from adapter_server.lifecycle.leasing import Leasing
from adapter_server.lifecycle.registry import Registry
from adapter_server.lifecycle.residency import Residency
from adapter_server.lifecycle.usage import Usage
from adapter_server.lifecycle.workers import Workers


class AdapterManager:
    def __init__(
        self, folder: StoreFolder, checker: Checker, workers: Workers, usage: Usage
    ) -> None:
        self.base, self.limits = checker.base, checker.limits
        self.store, self.usage = folder.store, usage
        self.residency = residency = Residency(checker, folder.store, workers)
        self.registry = Registry(self.base.served_names)
        self.follower = follower = Follower(folder.catalog, self.registry, self._apply)
        self.collector = Collector(folder, self.registry, residency)
        self.changes = Changes(folder, checker, residency, follower, self.collector)
        self.leasing = Leasing(folder.store, checker, residency, follower, usage)
        # Why a name in the watched folder is not served as it stands there.
        self.source_errors: dict[str, str] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Follows other servers' changes and collects what is unreferenced, until it is left."""
        await self.follower.sync()
        tasks = [asyncio.create_task(work) for work in (self.follower.run(), self.collector.run())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self.changes.close()

    def _apply(self, changes: Mapping[str, Entry | None]) -> None:
        for digest in self.registry.apply(changes):
            self.collector.note(digest)
        for name, entry in changes.items():
            if entry is None:
                self.usage.forget(name)
            for digest in entry.digests if entry else ():
                self.residency.look_again(digest)
