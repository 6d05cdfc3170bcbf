"""The record of who changed what. Each event is written in the transaction of its change."""

import json
import time
from collections.abc import Iterable, Mapping

from sqlalchemy import Connection, func, select

from adapter_commons.catalog import upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.prefixes import own_rows
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.reports import KEY_ACTIONS, Action, Event, State, Subject
from adapter_commons.catalog.schema import events
from adapter_commons.identity.callers import Caller

# This bound is for each name, so that no tenant can push out another's events.
KEPT_EVENTS = 1000
# This one is for all the events that the keys of one prefix have caused, on any names.
KEPT_TENANT_BYTES = 2**22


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
        of: Subject | None = None,
    ) -> list[Event]:
        """Those that follow the event `after` in the chosen order."""
        some = select(events.c.id).filter_by(name=name) if name else select(events.c.id)
        if of:
            is_of_key = events.c.action.in_(KEY_ACTIONS)
            some = some.where(is_of_key if of == "keys" else ~is_of_key)
        with upgrades.reading(self._database) as db:
            # A key's name has no slash, so no prefix shows a key's events.
            own = own_rows(db, some, events.c.name, prefix).c.id
            page = select(own).order_by(own.desc() if newest_first else own).limit(limit)
            if after:
                page = page.where(own < after if newest_first else own > after)
            rows = db.execute(select(events).where(events.c.id.in_(page)))
            found = [Event(**row._mapping) for row in rows]
        return sorted(found, key=lambda event: event.id, reverse=newest_first)

    def adopt(self, others: Iterable[Event]) -> None:
        """From another catalog. Names that have events here keep only those."""
        with upgrades.changing(self._database, long=True) as db:
            known = set(db.scalars(select(events.c.name).distinct()))
            new = (event.model_dump() for event in others if event.name not in known)
            if rows := [row | {"id": at} for at, row in enumerate(new, _next_id(db))]:
                db.execute(events.insert(), rows)


def record(
    db: Connection, caller: Caller, action: Action, name: str, *states: State, least_id: int = 0
) -> None:
    """`states` are the one before and the one after."""
    values: dict[str, object] = {"actor": caller.name, "action": action, "name": name}
    values |= {"id": max(_next_id(db), least_id), "time": int(time.time())}
    values |= {"before": states[0], "after": states[1]}
    if tenant := caller.prefix:
        so_far = db.scalar(select(func.max(events.c.tenant_bytes)).where(events.c.tenant == tenant))
        total = (so_far or 0) + len(json.dumps(values))
        values |= {"tenant": tenant, "tenant_bytes": total}
    db.execute(events.insert().values(values))
    if tenant:
        is_too_old = events.c.tenant_bytes < total - KEPT_TENANT_BYTES
        db.execute(events.delete().filter_by(tenant=tenant).where(is_too_old))
    own = select(events.c.id).filter_by(name=name).order_by(events.c.id.desc())
    if too_old := db.scalar(own.offset(KEPT_EVENTS).limit(1)):
        db.execute(events.delete().filter_by(name=name).where(events.c.id <= too_old))


def state(entry: Entry | None, other: Entry | None) -> State:
    """What an event records of `entry`. Labels that are the same in `other` are left out."""
    if entry is None:
        return None
    theirs: Mapping[int, object] = {v.number: v.labels for v in other.versions} if other else {}
    labels = {
        str(v.number): v.labels for v in entry.versions if v.labels != theirs.get(v.number, {})
    }
    found: dict[str, object] = {
        "current": entry.current and entry.current.number,
        "versions": {str(version.number): version.adapter.digest for version in entry.versions},
        "aliases": entry.release.aliases,
        "traffic": {str(number): share for number, share in entry.release.traffic.items()},
        "keep_loaded": entry.release.keep_loaded,
        "labels": labels,
    }
    if entry.release.shared:
        found["shared"] = True
    if rollout := entry.release.rollout:
        where = rollout.reason or f"version {rollout.plan.version} at {rollout.share:g}%"
        found["rollout"] = f"{rollout.state}: {where}"
    return found


def _next_id(db: Connection) -> int:
    return (db.scalar(select(func.max(events.c.id))) or 0) + 1
