"""After a restart, loads the adapters that were used most, while the server has nothing to do."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from adapter_commons.catalog.records import Version
from adapter_commons.catalog.totals import Totals
from adapter_commons.errors import RefusalError, quote, with_cause
from adapter_commons.identity.adapter import Adapter, Kind, Selection
from adapter_server.catalog_copy.follower import Follower
from adapter_server.catalog_copy.registry import Registry
from adapter_server.serving.residency import Residency

_MOST_MODELS, _DAYS_BACK = 1024, 1
_QUIET_SECONDS = 0.5


async def preload(
    totals: Totals, follower: Follower, residency: Residency, is_busy: Callable[[], bool]
) -> None:
    """Nothing is unloaded or downloaded. The most used come last, and so stay longest."""
    since, models = datetime.now(UTC).date() - timedelta(_DAYS_BACK), []
    with suppress(RefusalError):
        await follower.complete()
        models = await asyncio.to_thread(totals.most_used, since, _MOST_MODELS)
    for model in reversed(_fitting(follower.registry, residency, models)):
        while is_busy() or not residency.is_at_rest:
            await asyncio.sleep(_QUIET_SECONDS)
        versions = _versions(follower.registry, residency, model)
        parts = _held(residency, versions)
        if not versions or any(residency.caches[part.kind].is_full for part in parts):
            continue
        try:
            for version in versions:
                await residency.warm(version.adapter)
                residency.demand.preloaded.add(version.name)
            residency.demand.note(model, versions, has_run=False)
        except Exception as error:  # A request would be told the same.
            residency.incidents.report(f"{quote(model)} was not preloaded: {with_cause(error)}")


def _fitting(registry: Registry, residency: Residency, models: list[str]) -> list[str]:
    rooms, chosen = residency.rooms, []
    taken: dict[Kind, set[str]] = {kind: set() for kind in rooms}
    for model in models:
        parts = _held(residency, _versions(registry, residency, model))
        if parts and all(len(taken[part.kind]) < rooms[part.kind].loaded for part in parts):
            chosen.append(model)
            for part in parts:
                taken[part.kind].add(part.digest)
    return chosen


def _versions(registry: Registry, residency: Residency, model: str) -> tuple[Version, ...]:
    """Empty, unless this replica has their files and can serve them."""
    with suppress(RefusalError):
        versions = registry.resolve(model)
        parts = [part for version in versions for part in version.adapter.stored]
        # Usage counts a mix under its names, without the weights.
        if not Selection.of(version.adapter for version in versions):
            return ()
        if all(residency.is_here(part) and not residency.verifier.problem(part) for part in parts):
            return versions
    return ()


def _held(residency: Residency, versions: tuple[Version, ...]) -> list[Adapter]:
    parts = (part for version in versions for part in version.adapter.stored)
    return [part for part in parts if part.kind in residency.caches]
