"""What one caller may know of the workers' memory. A tenant sees only what its own names caused."""

from collections.abc import Mapping

from adapter_commons.catalog.records import Entry
from adapter_commons.identity.callers import Caller
from adapter_server.replies import HeldSlot, KindSlots
from adapter_server.serving.residency import Residency, Tier

_VERSIONS_SHOWN = 3


class VisibleResidency:
    """It is a snapshot, so one instance serves for all the adapters of a listing."""

    def __init__(self, residency: Residency, caller: Caller) -> None:
        self._residency, self._tenant = residency, caller.prefix
        recency = residency.demand.recency
        self._loaded = recency.loaded(self._tenant) if self._tenant else set()
        self._in_slots = recency.in_slots(self._tenant) if self._tenant else set()

    def tier(self, entry: Entry) -> Tier:
        adapter = entry.shown.adapter
        # A name with `keep_loaded` stays in memory however long ago it was used.
        at_least = Tier.HOST if entry.release.keep_loaded else Tier.DISK
        parts = (part for part in adapter.stored if part.kind in self._residency.caches)
        highest = min((self._highest_tier(part.digest) for part in parts), default=Tier.DISK)
        return min(self._residency.tier(adapter), max(highest, at_least))

    def slots(self, entries: list[Entry]) -> list[KindSlots]:
        """For each kind that this engine serves. `entries` are the caller's that may hold one."""
        residency, kinds, tenant = self._residency, [], self._tenant or None
        loaded = {d for cache in residency.caches.values() for d in cache if self._highest_tier(d)}
        versions = _versions_by_digest(entries, loaded)
        for kind, room in residency.rooms.items():
            cache, queue = residency.caches[kind], residency.caches[kind].queue
            held = [
                HeldSlot(digest=d, versions=versions.get(d, []), running=queue.in_use(d, tenant))
                for d in residency.slots[kind].digests
                if not tenant or (d in versions and self._highest_tier(d) is Tier.DEVICE)
            ]
            held.sort(key=lambda slot: slot.versions)
            counts = {
                "loaded": sum(digest in loaded for digest in cache),
                "max_loaded": room.loaded,
                "waiting": cache.waiting(tenant),
            }
            if not room.off:
                kinds.append(KindSlots(kind=kind, slots=room.slots, held=held, **counts))
        return kinds

    def _highest_tier(self, digest: str) -> Tier:
        """The caller sees the stored adapter no higher than this."""
        if self._tenant and digest not in self._loaded:
            return Tier.DISK
        return Tier.HOST if self._tenant and digest not in self._in_slots else Tier.DEVICE


def _versions_by_digest(entries: list[Entry], digests: set[str]) -> Mapping[str, list[str]]:
    found: dict[str, list[str]] = {}
    for version in (version for entry in entries for version in entry.versions):
        for digest in digests.intersection(part.digest for part in version.adapter.stored):
            found[digest] = [*found.get(digest, ()), str(version)][:_VERSIONS_SHOWN]
    return found
