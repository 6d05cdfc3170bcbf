"""Puts the three jobs together: changing adapters, leasing them, and collecting them."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from adapter_commons.catalog.records import Entry
from adapter_commons.errors import StorageError
from adapter_commons.store.folder import StoreFolder
from adapter_server.catalog_copy.follower import Follower
from adapter_server.catalog_copy.registry import Registry
from adapter_server.releases.changes import Changes
from adapter_server.releases.collector import Collector
from adapter_server.releases.remakes import Remakes
from adapter_server.releases.transients import Transients
from adapter_server.serving.checker import Checker
from adapter_server.serving.keep_loaded import keep_loaded
from adapter_server.serving.leasing import Leasing
from adapter_server.serving.residency import Residency
from adapter_server.serving.usage import Usage
from adapter_server.serving.workers import Workers
from adapter_server.tenants.ledger import Ledger
from adapter_server.tenants.quotas import Quotas
from adapter_server.tenants.reports import Reports

_RETRY_SECONDS = 5


class AdapterManager:
    def __init__(
        self, folder: StoreFolder, checker: Checker, workers: Workers, usage: Usage
    ) -> None:
        self.base, self.weights, self.limits = checker.base, checker.weights, checker.limits
        self.store, self.catalog, self.usage = folder.store, folder.catalog, usage
        self.residency = residency = Residency(checker, folder.store, workers)
        self.registry = Registry(self.base.served_names)
        self.follower = follower = Follower(folder.catalog, self.registry, self._follow)
        self.collector = Collector(folder, self.registry, residency)
        self.remakes = Remakes(checker.weights, folder.store)
        self.changes = Changes(folder, checker, residency, follower, self.collector, self.remakes)
        self.transients = Transients(self.changes, follower, residency, self.collector, self._apply)
        self.leasing = Leasing(folder.store, checker, residency, follower, usage)
        self.keyring, self.checker = follower.keyring, checker
        self.ledger = Ledger(folder.catalog.totals, self.registry.count_under)
        self.reports = Reports(folder.catalog, self.ledger)
        self.quotas = Quotas(self.registry, folder.catalog.keep_versions)
        # Why a name in the watched folder is not served as it stands there.
        self.source_errors: dict[str, str] = {}
        self.preloaded: set[str] = set()

    @asynccontextmanager
    async def running(self, *, may_defer: bool = False) -> AsyncIterator[None]:
        """Runs the background jobs, such as following other servers' changes, until it is left.

        With `may_defer`, it does not wait until a large catalog has been read.
        """
        await self.follower.start(may_defer)
        jobs = [self.follower.run(), self.ledger.run(), self._collect()]
        jobs.append(keep_loaded(self.registry, self.residency))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self.changes.close()
            self.transients.close()
            self.remakes.close()
            self.reports.close()
            await self.ledger.close()

    async def _collect(self) -> None:
        """Only a complete registry knows which files are needed."""
        while True:
            try:
                await self.follower.complete()
            except StorageError as error:
                self.residency.incidents.report(f"The catalog's names cannot be read yet: {error}")
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await self.collector.run()

    def _follow(self, changes: Mapping[str, Entry | None]) -> None:
        if changes:
            self.transients.follow(self.remakes.follow(changes))

    def _apply(self, changes: Mapping[str, Entry | None]) -> None:
        self.residency.demand.follow(changes)
        for digest in self.registry.apply(changes):
            self.collector.note(digest)
        for name, entry in changes.items():
            self.usage.versions.follow(name, entry)
            if entry is None:
                self.usage.forget(name)
            for digest in entry.digests if entry else ():
                self.residency.look_again(digest)
