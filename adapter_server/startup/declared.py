"""How the adapters of flags and of a watched folder meet the stored ones at start-up."""

import asyncio
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager

from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.records import Entry, History, Origin
from adapter_commons.errors import StorageError
from adapter_commons.sources.trees import names_in
from adapter_server.releases.changes import Adding, Changes
from adapter_server.releases.watch import QUIET_SECONDS, Watcher
from adapter_server.startup.preflight import Measured


def watched_names(args: Namespace, catalog: Catalog) -> set[str]:
    """The served names that the watched folder has given before, and still has."""
    given = catalog.declared_names() - _flag_names(args) if args.watch else ()
    return {name for name in given if (args.watch / name).is_dir()}


def declared_names(args: Namespace, watched: Collection[str]) -> set[str]:
    return {*(names_in(args.watch, watched) if args.watch else ()), *_flag_names(args)}


def _flag_names(args: Namespace) -> set[str]:
    return {given.name for given in (*args.prompt_adapters, *args.lora_modules)}


def abandoned(histories: Mapping[str, History], declared: Collection[str]) -> dict[str, Origin]:
    """The names whose flag or watched subfolder is gone, and which of the two it was."""
    return {
        name: history.entry.owner
        for name, history in histories.items()
        if history.entry and history.entry.owner is not Origin.API and name not in declared
    }


def to_serve(
    histories: Mapping[str, History], declared: Collection[str], gone: Collection[str]
) -> list[Entry]:
    """The stored entries that the engine must have room for."""
    entries = (h.kept if name in declared else h.entry for name, h in histories.items())
    return [entry for entry in entries if entry and entry.name not in gone]


@asynccontextmanager
async def declared_adapters(
    changes: Changes,
    source_errors: dict[str, str],
    given: Sequence[Measured],
    args: Namespace,
    watched: Collection[str],
) -> AsyncIterator[None]:
    """Adds what the flags give, then watches `--watch` until it is left."""
    for adapter in given:
        await _add(changes, adapter)
    flag_names = _flag_names(args)
    for name in flag_names - {adapter.name for adapter in given}:
        await changes.unhide(name)
    if not args.watch:
        yield
        return
    watcher = Watcher(args.watch, changes, source_errors, flag_names, watched)
    await watcher.scan(time.monotonic())
    await asyncio.sleep(QUIET_SECONDS + 0.1)
    await watcher.scan(time.monotonic())
    watching = asyncio.create_task(watcher.run())
    try:
        yield
    finally:
        watching.cancel()


async def _add(changes: Changes, given: Measured) -> None:
    """A server must start on a full disk, or nobody could remove anything."""
    name, folder, options = given.name, given.folder, given.options
    try:
        await changes.add(
            name, folder, Origin.FLAG, options=options, adding=Adding(source=given.source)
        )
    except StorageError:
        fingerprint = await changes.intake.fingerprint(folder, options, given.adapter)
        if not await changes.is_served_from(name, fingerprint):
            raise
