"""Names that live in this replica's memory alone, as vLLM's own LoRAs do."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from adapter_commons.catalog.purges import Purged
from adapter_commons.catalog.records import Entry
from adapter_commons.errors import NotFoundError, RefusalError, naming_adapter, quote
from adapter_commons.sources.source import Source
from adapter_server.catalog_copy.follower import Follower
from adapter_server.releases.changes import Changes
from adapter_server.releases.collector import Collector
from adapter_server.serving.residency import Residency

logger = logging.getLogger(__name__)
Changed = Mapping[str, Entry | None]


@dataclass(frozen=True)
class _Load:
    holds: ExitStack
    # The stored entry of that name, which it hides meanwhile.
    hidden: Entry | None


class Transients:
    def __init__(
        self,
        changes: Changes,
        follower: Follower,
        residency: Residency,
        collector: Collector,
        apply: Callable[[Changed], None],
    ) -> None:
        """`apply` brings changes into the registry."""
        self._changes, self._residency = changes, residency
        self._follower, self._registry = follower, follower.registry
        self._collector, self._apply = collector, apply
        self._loads: dict[str, _Load] = {}

    @property
    def names(self) -> list[str]:
        return sorted(self._loads)

    def __contains__(self, name: str) -> bool:
        return name in self._loads

    def __getitem__(self, name: str) -> Entry:
        return self._registry.entries[name]

    async def load(self, name: str, source: Source, shown_as: str | None = None) -> None:
        """Running requests finish on what the name stood for before. A refusal uses `shown_as`."""
        self._changes.check_name(name)
        await self._follower.complete()
        with naming_adapter(shown_as or name):
            entry, holds = await self._changes.intake.hold_only(name, source)
        old = self._loads.get(name) or _Load(ExitStack(), self._registry.entries.get(name))
        with old.holds:
            self._loads[name] = _Load(holds, old.hidden)
            self._apply({name: entry})
        adapter = entry.shown.adapter
        self._residency.demand.note(name, entry.versions, has_run=False)
        logger.info("Adapter %s was loaded transiently (%.12s)", quote(name), adapter.digest)
        # A trainer has paused the engine now, so this costs no stream anything. If it fails, the
        # first request tries again and gives the reason.
        if self._residency.has_place_for(adapter):
            with suppress(RefusalError):
                await self._residency.warm(adapter)

    def unload(self, name: str) -> None:
        if not (load := self._loads.pop(name, None)):
            stored = "; DELETE /v1/adapters/{name} removes the stored one"
            remedy = stored if name in self._registry.entries else ""
            raise NotFoundError(f"this replica has no transient load named {quote(name)}{remedy}")
        with load.holds:
            self._apply({name: load.hidden})
        logger.info("Adapter %s was unloaded", quote(name))

    def follow(self, changes: Changed) -> None:
        """Takes the catalog's changes. One that a transient load hides shows after its unload."""
        changes = dict(changes)
        for name in changes.keys() & self._loads.keys():
            load = self._loads[name]
            for digest in load.hidden.digests if load.hidden else ():
                self._collector.note(digest)
            self._loads[name] = _Load(load.holds, changes.pop(name))
        self._apply(changes)

    def forget(self, purged: Purged) -> None:
        for name in filter(purged.covers, self.names):
            self.unload(name)

    def close(self) -> None:
        for load in self._loads.values():
            load.holds.close()
