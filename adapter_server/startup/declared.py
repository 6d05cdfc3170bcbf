"""How the adapters of flags and of a watched folder meet the stored ones at start-up."""

import asyncio
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from adapter_commons.catalog.records import Entry, Origin
from adapter_commons.store_folder import StoreFolder
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.lifecycle.watch import QUIET_SECONDS, Watcher
from adapter_server.startup.preflight import Measured


def forget_abandoned(
    folder: StoreFolder, given: Sequence[Measured], args: Namespace
) -> list[Entry]:
    """Remove the names whose flag or watched subfolder is gone, and return the other entries."""
    declared = {adapter.name for adapter in given}
    if args.watch:
        declared |= {path.name for path in args.watch.iterdir()}
    kept = []
    for name, entry in folder.catalog.changes()[1].items():
        # Another server on this store may have other flags.
        if entry and folder.alone and entry.owner is not Origin.API and name not in declared:
            folder.catalog.remove(name, entry.owner)
        elif entry:
            kept.append(entry)
    return kept


@asynccontextmanager
async def declared_adapters(
    manager: AdapterManager, given: Sequence[Measured], args: Namespace
) -> AsyncIterator[None]:
    """Adds what the flags give, then watches `--watch` until it is left."""
    for adapter in given:
        await manager.add(adapter.name, adapter.folder, Origin.FLAG, options=adapter.options)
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
