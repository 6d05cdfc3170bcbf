"""After a restart, loads the adapters that were used most, while the server has nothing to do."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from adapter_commons.catalog.records import Version
from adapter_commons.errors import RefusalError, quote, with_cause
from adapter_commons.identity.adapter import Adapter, Kind
from adapter_server.manager import AdapterManager

_MOST_MODELS, _DAYS_BACK = 1024, 1
_QUIET_SECONDS = 0.5


async def preload(manager: AdapterManager) -> None:
    """It unloads nothing and downloads nothing. The most used come last, and so stay longest."""
    since, residency = datetime.now(UTC).date() - timedelta(_DAYS_BACK), manager.residency
    models = []
    with suppress(RefusalError):
        await manager.follower.complete()
        models = await asyncio.to_thread(manager.catalog.totals.most_used, since, _MOST_MODELS)
    for model in reversed(_fitting(manager, models)):
        while manager.ledger.is_billing or not residency.is_at_rest:
            await asyncio.sleep(_QUIET_SECONDS)
        versions = _versions(manager, model)
        if not versions or any(residency.caches[p.kind].is_full for p in _held(manager, versions)):
            continue
        try:
            for version in versions:
                await residency.warm(version.adapter)
                manager.preloaded.add(version.name)
            residency.demand.note(model, versions, has_run=False)
        except Exception as error:  # A request would be told the same.
            residency.incidents.report(f"{quote(model)} was not preloaded: {with_cause(error)}")


def _fitting(manager: AdapterManager, models: list[str]) -> list[str]:
    rooms, chosen = manager.limits.rooms, []
    taken: dict[Kind, set[str]] = {kind: set() for kind in rooms}
    for model in models:
        parts = _held(manager, _versions(manager, model))
        if parts and all(len(taken[part.kind]) < rooms[part.kind].loaded for part in parts):
            chosen.append(model)
            for part in parts:
                taken[part.kind].add(part.digest)
    return chosen


def _versions(manager: AdapterManager, model: str) -> tuple[Version, ...]:
    """None, unless this replica has their files and can serve them."""
    with suppress(RefusalError):
        versions, residency = manager.registry.resolve(model), manager.residency
        parts = [part for version in versions for part in version.adapter.stored]
        if all(residency.is_here(part) and not residency.problem(part) for part in parts):
            return versions
    return ()


def _held(manager: AdapterManager, versions: tuple[Version, ...]) -> list[Adapter]:
    parts = (part for version in versions for part in version.adapter.stored)
    return [part for part in parts if part.kind in manager.residency.caches]
