"""How the adapters of flags and of a watched folder meet the stored ones at start-up."""

import asyncio
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from adapter_commons.catalog.records import Entry, Origin
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.lifecycle.watch import QUIET_SECONDS, Watcher
from adapter_server.startup.preflight import Measured


def abandoned(
    stored: Mapping[str, Entry | None], given: Sequence[Measured], args: Namespace
) -> dict[str, Origin]:
    """The names whose flag or watched subfolder is gone, with that owner."""
    declared = {adapter.name for adapter in given}
    if args.watch:
        declared |= {path.name for path in args.watch.iterdir()}
    return {
        name: entry.owner
        for name, entry in stored.items()
        if entry and entry.owner is not Origin.API and name not in declared
    }


@asynccontextmanager
async def declared_adapters(
    manager: AdapterManager, given: Sequence[Measured], gone: Mapping[str, Origin], args: Namespace
) -> AsyncIterator[None]:
    """Adds and removes what the flags call for, then watches `--watch` until it is left."""
    for adapter in given:
        await manager.add(adapter.name, adapter.folder, Origin.FLAG)
    for name, owner in gone.items():
        await manager.remove(name, owner)
    if not args.watch:
        yield
        return
    watcher = Watcher(args.watch, manager, {adapter.name for adapter in given})
    await watcher.scan(time.monotonic())
    await asyncio.sleep(QUIET_SECONDS + 0.1)
    await watcher.scan(time.monotonic())
    watching = asyncio.create_task(watcher.run())
    try:
        yield
    finally:
        watching.cancel()
