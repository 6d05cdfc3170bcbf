"""What one caller may know of the workers' memory. A tenant sees only what its own names caused."""

from adapter_commons.catalog.records import Entry
from adapter_commons.errors import RefusalError
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.callers import Caller
from adapter_server.manager import AdapterManager
from adapter_server.serving.residency import Tier


class Sight:
    """As of the moment when it is made, so one serves for all the adapters of a listing."""

    def __init__(self, manager: AdapterManager, caller: Caller) -> None:
        self._manager, self._tenant = manager, caller.prefix
        recency = manager.residency.demand.recency
        self._loaded = recency.loaded(self._tenant) if self._tenant else set()
        self._in_slots = recency.in_slots(self._tenant) if self._tenant else set()

    def highest_tier(self, digest: str) -> Tier:
        """The caller sees the stored adapter no higher than this."""
        if self._tenant and digest not in self._loaded:
            return Tier.DISK
        return Tier.HOST if self._tenant and digest not in self._in_slots else Tier.DEVICE

    def tier(self, entry: Entry) -> Tier:
        adapter, residency = entry.shown.adapter, self._manager.residency
        # These stay in memory however long ago they were used.
        at_least = Tier.HOST if entry.release.keep_loaded else Tier.DISK
        parts = (part for part in adapter.stored if part.kind in residency.caches)
        highest = min((self.highest_tier(part.digest) for part in parts), default=Tier.DISK)
        return min(residency.tier(adapter), max(highest, at_least))

    def problem(self, entry: Entry) -> str | None:
        """A tenant hears of a failed load only once a request for its own version has failed."""
        if self._tenant and not self._manager.usage.versions.of(entry.shown).errors:
            return self._misfit(entry.shown.adapter)
        return self._manager.residency.problem(entry.shown.adapter)

    def _misfit(self, adapter: Adapter) -> str | None:
        try:
            self._manager.checker.check_stored(adapter)
        except RefusalError as error:
            return str(error)
        return None
