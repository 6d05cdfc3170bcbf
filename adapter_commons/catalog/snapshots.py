"""Copies a catalog whole, between SQLite and PostgreSQL in any direction."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from sqlalchemy import Connection, String, cast, func, select

from adapter_commons.catalog import events, histories, removals, schema, upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.reports import Action
from adapter_commons.catalog.schema import names, versions
from adapter_commons.errors import StartupError
from adapter_commons.identity.callers import ADMIN

# These describe one deployment, or what is under way in it.
_NOT_COPIED = (schema.bucket, schema.copies, schema.replicas, schema.drafts, schema.draft_parts)
_COPIED = [table for table in schema.metadata.sorted_tables if table not in _NOT_COPIED]
_ROWS_AT_ONCE = 2000
_IS_BEGINNING = schema.events.c.action == Action.BEGIN_RESTORE
# 2026-01-01. Counted from here, seconds fit the column of version numbers for 68 years.
_EPOCH = 1767225600
# The versions, as `name@N`, that need each stored adapter.
Uses = Mapping[str, list[str]]


def uses(database: Database) -> Uses:
    with upgrades.reading(database, long=True) as db:
        return _uses(db)


def is_empty(db: Connection) -> bool:
    """A server's start alone leaves a catalog empty, and so does `begin_restore`."""
    filled = [select(table) for table in (names, schema.keys, schema.usage, schema.drafts)]
    filled.append(select(schema.events).where(~_IS_BEGINNING))
    return not any(db.execute(rows.limit(1)).first() for rows in filled)


def begin_restore(new: Connection) -> None:
    """Leaves an event in an empty catalog, which `restore` replaces along with all else."""
    new.execute(schema.events.delete())
    events.record(new, ADMIN, Action.BEGIN_RESTORE, "", None, None)


def check_no_restore_is_pending(database: Database, store: str) -> None:
    """Such a store lacks the backup's keys, and would give out its version numbers again."""
    first = select(_IS_BEGINNING).order_by(schema.events.c.id).limit(1)
    with upgrades.reading(database) as db:
        if db.scalar(first) and is_empty(db):
            raise StartupError(
                f"a restore into {store} is still running or was cut short; wait for it, run "
                "`adapter-server restore` again, or use a new store"
            )


def take(source: Database, target: Database, may_take: Callable[[Uses], bool]) -> Uses | None:
    """Copies one moment of `source`, unless `may_take` turns that moment down."""
    with upgrades.reading(source, long=True) as old:
        if not may_take(found := _uses(old)):
            return None
        with upgrades.changing(target, long=True) as new:
            _copy(old, new)
    return found


def restore(source: Database, new: Connection, backed_up_at: int) -> int:
    """Returns the number that the next version of any name gets.

    Nothing tells which numbers, ETags and event ids were given out after the backup. So they all
    jump to what the clock gives, which none has reached by counting.
    """
    with upgrades.reading(source, long=True) as old:
        _copy(old, new)
    seconds = int(time.time()) - _EPOCH
    number = max(seconds, new.scalar(select(func.max(names.c.last_version))) or 0)
    revision = max(1000 * seconds, histories.newest_revision(new) + 1)
    new.execute(names.update().values(last_version=number, revision=revision, edition=revision))
    removals.raise_floor(new, "", number, revision)
    state = {"backed_up_at": backed_up_at}
    events.record(new, ADMIN, Action.RESTORE, "", None, state, least_id=1000 * seconds)
    return number + 1


def _copy(old: Connection, new: Connection) -> None:
    for table in reversed(_COPIED):
        new.execute(table.delete())
    for table in _COPIED:
        rows = old.execute(select(table).execution_options(yield_per=_ROWS_AT_ONCE)).mappings()
        for part in rows.partitions():
            new.execute(table.insert(), [dict(row) for row in part])


def _uses(db: Connection) -> Uses:
    found = defaultdict(list)
    columns = (versions.c.name, versions.c.number, versions.c.digest)
    for name, number, own, parts in db.execute(select(*columns, cast(versions.c.parts, String))):
        for digest in [part["digest"] for part in json.loads(parts)] or [own]:
            found[digest].append(f"{name}@{number}")
    return dict(found)
