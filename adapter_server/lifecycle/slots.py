"""Which slots hold what, as the admin routes describe it."""

from pydantic import BaseModel, Field

from adapter_commons.adapter import Kind
from adapter_server.lifecycle.manager import AdapterManager

_VERSIONS_SHOWN = 3


class HeldSlot(BaseModel):
    digest: str
    versions: list[str] = Field(description="Up to three with this content, of names in use.")
    running: bool


class KindSlots(BaseModel):
    kind: Kind
    slots: int = Field(description="0 for prefixes, which live in the KV cache.")
    held: list[HeldSlot]
    loaded: int
    max_loaded: int
    waiting: int


def describe_slots(manager: AdapterManager) -> list[KindSlots]:
    """For each kind that this engine serves, as of the last `refresh_slots`."""
    limits, residency = manager.limits, manager.residency
    room = {
        Kind.LORA: (limits.lora_slots, 0 if limits.lora_off else limits.host_loras),
        Kind.SOFT_PROMPT: (limits.slots, limits.host_prompts),
        Kind.EMBEDDING: (limits.tables, limits.tables),
        Kind.PREFIX: (0, 0 if limits.prefixes_off else limits.host_prefixes),
    }
    kinds, versions = [], _versions_of(manager, {d for k in room for d in residency.on_device(k)})
    for kind, (slots, max_loaded) in room.items():
        cache = residency.caches[kind]
        held = [
            HeldSlot(digest=digest, versions=versions[digest], running=cache.gate.in_use(digest))
            for digest in sorted(residency.on_device(kind), key=versions.__getitem__)
        ]
        counts = {"loaded": len(cache), "max_loaded": max_loaded, "waiting": cache.gate.waiting}
        kinds.append(KindSlots(kind=kind, slots=slots, held=held, **counts))
    return [kind for kind in kinds if kind.max_loaded]


def _versions_of(manager: AdapterManager, digests: set[str]) -> dict[str, list[str]]:
    """Only a request loads an adapter, so the rest of the catalog need not be read."""
    found: dict[str, list[str]] = {digest: [] for digest in digests}
    for entry in filter(None, map(manager.registry.entries.get, manager.usage.names)):
        for version in entry.versions:
            for part in version.adapter.stored:
                if part.digest in found and len(found[part.digest]) < _VERSIONS_SHOWN:
                    found[part.digest].append(str(version))
    return found
