"""Which slots hold what, as the admin routes describe it."""

from pydantic import BaseModel, Field

from adapter_commons.identity.adapter import Kind
from adapter_server.lifecycle.manager import AdapterManager

_VERSIONS_SHOWN = 3


class HeldSlot(BaseModel):
    digest: str
    versions: list[str] = Field(description="Up to three with this content, of names in use.")
    running: bool


class KindSlots(BaseModel):
    kind: Kind
    slots: int = Field(description="0 for the kinds that take none, such as prefixes.")
    held: list[HeldSlot]
    loaded: int
    max_loaded: int
    waiting: int


def describe_slots(manager: AdapterManager) -> list[KindSlots]:
    """For each kind that this engine serves, as of the last `refresh_slots`."""
    residency, kinds = manager.residency, []
    versions = _versions_of(manager, {d for r in residency.slots.values() for d in r.digests})
    for kind, room in manager.limits.rooms.items():
        cache = residency.caches[kind]
        held = [
            HeldSlot(digest=digest, versions=versions[digest], running=cache.gate.in_use(digest))
            for digest in sorted(residency.slots[kind].digests, key=versions.__getitem__)
        ]
        counts = {"loaded": len(cache), "max_loaded": room.loaded, "waiting": cache.gate.waiting}
        if not room.off:
            kinds.append(KindSlots(kind=kind, slots=room.slots, held=held, **counts))
    return kinds


def _versions_of(manager: AdapterManager, digests: set[str]) -> dict[str, list[str]]:
    """Only a request loads an adapter, so the rest of the catalog need not be read."""
    found: dict[str, list[str]] = {digest: [] for digest in digests}
    for entry in filter(None, map(manager.registry.entries.get, manager.usage.names)):
        for version in entry.versions:
            for part in version.adapter.stored:
                if part.digest in found and len(found[part.digest]) < _VERSIONS_SHOWN:
                    found[part.digest].append(str(version))
    return found
