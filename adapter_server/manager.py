"""Builds the parts that change, serve and count adapters, and runs their background jobs.

Only the code that starts a front end uses the manager. Every other module is given its parts.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from adapter_commons.catalog.purges import Purged
from adapter_commons.catalog.records import Entry
from adapter_commons.errors import StorageError
from adapter_commons.store.folder import StoreFolder
from adapter_server.catalog_copy.follower import Follower
from adapter_server.catalog_copy.registry import Registry
from adapter_server.releases.applying import Applying
from adapter_server.releases.changes import Changes
from adapter_server.releases.collector import Collector
from adapter_server.releases.combine import Combiner
from adapter_server.releases.description import Descriptions
from adapter_server.releases.drafting import Drafting
from adapter_server.releases.export import Exporter
from adapter_server.releases.feedback import Ratings
from adapter_server.releases.figures import FleetFigures
from adapter_server.releases.reconversions import Reconversions
from adapter_server.releases.rollouts import Rollouts
from adapter_server.releases.transients import Transients
from adapter_server.serving.accounts import Accounts
from adapter_server.serving.canaries import Canaries
from adapter_server.serving.checker import Checker
from adapter_server.serving.keep_loaded import keep_loaded
from adapter_server.serving.leasing import Leasing
from adapter_server.serving.preload import preload
from adapter_server.serving.residency import Residency
from adapter_server.serving.stats import Stats
from adapter_server.serving.workers import Workers
from adapter_server.tenants.key_uses import KeyUses
from adapter_server.tenants.ledger import Ledger
from adapter_server.tenants.quotas import Quotas
from adapter_server.tenants.reports import Reports

_RETRY_SECONDS = 5


class AdapterManager:
    def __init__(
        self, folder: StoreFolder, checker: Checker, workers: Workers, stats: Stats
    ) -> None:
        store, catalog = self.store, self.catalog = folder.store, folder.catalog
        self.folder, self.checker, self.stats = folder, checker, stats
        self.registry = Registry(checker.base.served_names)
        self.follower = follower = Follower(catalog, self.registry, self._follow)

        self.ledger = Ledger(catalog.totals, self.registry.count_under)
        self.reports = Reports(catalog, self.ledger)
        self.key_uses = KeyUses(catalog.keys, follower.keyring)
        self.quotas = Quotas(self.registry, catalog.keep_versions)

        self.residency = residency = Residency(checker, store, workers)
        self.canaries = Canaries(catalog.figures)
        self.accounts = Accounts(self.ledger, stats.count, self.canaries.count)
        self.leasing = Leasing(store, checker, residency, follower, stats, self.accounts)

        self.collector = Collector(folder, self.registry, residency)
        self.reconversions = Reconversions(checker.weights, store)
        self.changes = Changes(
            folder, checker, residency, follower, self.collector, self.reconversions
        )
        self.transients = Transients(self.changes, follower, residency, self.collector, self._apply)
        self.combiner = Combiner(
            self.changes, follower, self.quotas, store, checker, residency.verifier
        )
        self.exporter = Exporter(follower, store, checker)
        self.figures = FleetFigures(catalog.figures, self.canaries)
        self.descriptions = Descriptions(
            follower, residency, checker, stats, self.reconversions, self.figures
        )
        self.ratings = Ratings(catalog.figures, self.changes, self.registry)
        self.rollouts = Rollouts(self.changes, self.registry, self.figures)
        self.drafting = Drafting(catalog.drafts, self.changes, checker, self.collector)
        self.applying = Applying(catalog, self.changes, self.drafting, residency.verifier)
        follower.on_purge.append(self._forget)

    @asynccontextmanager
    async def running(self, *, may_defer: bool = False) -> AsyncIterator[None]:
        """Runs the background jobs, such as following other servers' changes, until it is left.

        With `may_defer`, it does not wait until a large catalog has been read.
        """
        await self.follower.start(may_defer)
        jobs = [self.follower.run(), self.ledger.run(), self._collect()]
        jobs += [
            self.canaries.run(),
            self.rollouts.guard(),
            self.key_uses.run(),
            self.drafting.run(),
        ]
        jobs.append(keep_loaded(self.registry, self.residency))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            for part in (self.changes, self.transients, self.reconversions, self.reports):
                part.close()
            self.figures.close()
            self.accounts.close()
            await asyncio.gather(self.ledger.close(), self.canaries.close(), self.key_uses.close())

    async def preload(self) -> None:
        await preload(self.catalog.totals, self.follower, self.residency, self.accounts.has_open)

    def leaving(self) -> list[str]:
        """The prefixes whose revoked keys have usage that is not in the catalog yet."""
        revoked = filter(self.follower.keyring.is_revoked, self.accounts.unsettled())
        return sorted({caller.prefix for caller in revoked})

    def _forget(self, purged: Purged) -> None:
        self.transients.forget(purged)
        self.ledger.start_afresh()
        self.collector.sweep_elsewhere()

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
            self.transients.follow(self.reconversions.follow(changes))

    def _apply(self, changes: Mapping[str, Entry | None]) -> None:
        self.residency.demand.follow(changes)
        for digest in self.registry.apply(changes):
            self.collector.note(digest)
        for name, entry in changes.items():
            self.stats.follow(name, entry)
            for digest in entry.digests if entry else ():
                self.residency.verifier.look_again(digest)
