"""The record of who changed what. Each event is written in the transaction of its change."""

import time
from collections.abc import Iterable, Mapping

from sqlalchemy import Column, ColumnElement, Connection, func, select

from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.reports import Action, Event, State
from adapter_commons.catalog.schema import events

# For each name, so that no tenant can push out another's.
KEPT_EVENTS = 1000


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read(
        self,
        name: str = "",
        prefix: str = "",
        after: int = 0,
        limit: int | None = None,
        *,
        newest_first: bool = False,
    ) -> list[Event]:
        """Those that follow the event `after` in the chosen order."""
        query = select(events).order_by(events.c.id.desc() if newest_first else events.c.id)
        if after:
            query = query.where(events.c.id < after if newest_first else events.c.id > after)
        if name:
            query = query.where(events.c.name == name)
        # A key's name has no slash, so no prefix shows a key's events.
        query = query.where(is_under(events.c.name, prefix)).limit(limit)
        with self._database.transaction(writes=False) as db:
            return [Event(**row._mapping) for row in db.execute(query)]

    def adopt(self, others: Iterable[Event]) -> None:
        """From another catalog. Names that have events here keep only those."""
        with self._database.transaction(long=True) as db:
            known = set(db.scalars(select(events.c.name).distinct()))
            new = (event.model_dump() for event in others if event.name not in known)
            if rows := [row | {"id": at} for at, row in enumerate(new, _next_id(db))]:
                db.execute(events.insert(), rows)


def record(db: Connection, actor: str, action: Action, name: str, *states: State) -> None:
    """`states` are the one before and the one after."""
    values = {"actor": actor, "action": action, "before": states[0], "after": states[1]}
    db.execute(events.insert().values(id=_next_id(db), time=int(time.time()), name=name, **values))
    own = select(events.c.id).filter_by(name=name).order_by(events.c.id.desc())
    if too_old := db.scalar(own.offset(KEPT_EVENTS).limit(1)):
        db.execute(events.delete().filter_by(name=name).where(events.c.id <= too_old))


def state(entry: Entry | None, other: Entry | None) -> State:
    """It has only the labels that are not the same in `other`."""
    if entry is None:
        return None
    theirs: Mapping[int, object] = {v.number: v.labels for v in other.versions} if other else {}
    labels = {
        str(v.number): v.labels for v in entry.versions if v.labels != theirs.get(v.number, {})
    }
    return {
        "current": entry.current and entry.current.number,
        "versions": {str(version.number): version.adapter.digest for version in entry.versions},
        "aliases": entry.release.aliases,
        "traffic": {str(number): share for number, share in entry.release.traffic.items()},
        "keep_loaded": entry.release.keep_loaded,
        "labels": labels,
    }


def is_under(column: Column[str], prefix: str) -> ColumnElement[bool]:
    """SQLite's LIKE would ignore the case, and a range would depend on PostgreSQL's collation."""
    return func.substr(column, 1, len(prefix)) == prefix


def _next_id(db: Connection) -> int:
    return (db.scalar(select(func.max(events.c.id))) or 0) + 1
