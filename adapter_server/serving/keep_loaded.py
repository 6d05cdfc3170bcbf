"""Holds the names with `keep_loaded` in the workers' memory."""

import asyncio

from adapter_commons.errors import RefusalError, quote, with_cause
from adapter_commons.identity.adapter import Adapter
from adapter_server.catalog_copy.registry import Registry
from adapter_server.serving.residency import Residency

_TICK_SECONDS, _RETRY_SECONDS = 0.5, 10


async def keep_loaded(registry: Registry, residency: Residency) -> None:
    """Runs until it is cancelled, and never makes a request wait for room."""
    while True:
        kept, pause = _kept(registry, residency), _TICK_SECONDS
        for cache in residency.caches.values():
            cache.kept = kept
        for digest, (name, part) in kept.items():
            cache = residency.caches[part.kind]
            if digest in cache or not (cache.has_spare_room and cache.is_open(part)):
                continue
            try:
                await residency.warm(part)
                if (entry := registry.entries.get(name)) and entry.current:
                    residency.demand.note(name, (entry.current,), has_run=False)
            except RefusalError as error:
                line = f"Adapter {quote(name)} cannot be kept loaded: {with_cause(error)}"
                residency.incidents.report(line)
                pause = _RETRY_SECONDS
        await asyncio.sleep(pause)


def _kept(registry: Registry, residency: Residency) -> dict[str, tuple[str, Adapter]]:
    """By digest, the parts of the versions that are current, aliased or in a split."""
    return {
        part.digest: (name, part)
        for name in sorted(registry.kept_loaded)
        for number in registry.entries[name].in_service
        for part in registry.entries[name].version(number).adapter.stored
        if part.kind in residency.caches
    }
