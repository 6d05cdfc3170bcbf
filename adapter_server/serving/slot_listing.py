"""Which slots hold what, as the admin routes describe it."""

from adapter_commons.identity.callers import ADMIN, Caller
from adapter_server.manager import AdapterManager
from adapter_server.replies import HeldSlot, KindSlots
from adapter_server.serving.residency import Tier
from adapter_server.serving.visibility import Sight

_VERSIONS_SHOWN = 3


def describe_slots(manager: AdapterManager, caller: Caller = ADMIN) -> list[KindSlots]:
    """For each kind that this engine serves, as of the last `refresh_slots`.

    A tenant learns only of its own adapters and requests.
    """
    residency, kinds, tenant = manager.residency, [], caller.prefix or None
    highest = Sight(manager, caller).highest_tier
    loaded = {digest for cache in residency.caches.values() for digest in cache if highest(digest)}
    versions = _versions_of(manager, loaded, caller)
    for kind, room in manager.limits.rooms.items():
        cache, gate = residency.caches[kind], residency.caches[kind].gate
        held = [
            HeldSlot(digest=d, versions=versions.get(d, []), running=gate.in_use(d, tenant))
            for d in residency.slots[kind].digests
            if not tenant or (d in versions and highest(d) is Tier.DEVICE)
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


def _versions_of(
    manager: AdapterManager, digests: set[str], caller: Caller
) -> dict[str, list[str]]:
    """Only a request or a preload fills a slot, so the rest of the catalog need not be read."""
    found: dict[str, list[str]] = {}
    names = filter(caller.sees, sorted({*manager.usage.names, *manager.preloaded}))
    for entry in filter(None, map(manager.registry.entries.get, names)):
        for version in entry.versions:
            for digest in digests.intersection(part.digest for part in version.adapter.stored):
                found[digest] = [*found.get(digest, ()), str(version)][:_VERSIONS_SHOWN]
    return found
