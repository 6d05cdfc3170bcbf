"""Requests and tokens by key, model and day."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.dialects import postgresql, sqlite

from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.events import is_under
from adapter_commons.catalog.reports import UsageRow
from adapter_commons.catalog.schema import usage
from adapter_commons.identity.callers import Caller, KeyRole

GROUPS, COUNTS = (
    ("day", "key", "prefix", "model"),
    ("requests", "prompt_tokens", "completion_tokens"),
)


class Totals:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Each row has its writer's whole counts so far. An older release may write them too."""
        if rows:
            with self._database.transaction() as db:
                new = (sqlite if db.dialect.name == "sqlite" else postgresql).insert(usage)
                counts = {name: new.excluded[name] for name in COUNTS}
                db.execute(
                    new.on_conflict_do_update(index_elements=usage.primary_key, set_=counts), rows
                )

    def rows(self) -> list[dict[str, Any]]:
        """As `write` takes them."""
        with self._database.transaction(writes=False, long=True) as db:
            return [dict(row._mapping) for row in db.execute(select(usage))]

    def most_used(self, since: date, limit: int) -> list[str]:
        """Values of `model`, by their number of requests."""
        query = select(usage.c.model).where(usage.c.day >= since).group_by(usage.c.model)
        query = query.order_by(func.sum(usage.c.requests).desc()).limit(limit)
        with self._database.transaction(writes=False) as db:
            return list(db.scalars(query))

    def read(
        self, caller: Caller, since: date, until: date, offset: int, limit: int
    ) -> list[UsageRow]:
        """Summed over the writers, from `since` up to and including `until`."""
        groups = [usage.c[name] for name in GROUPS]
        query = select(*groups, *(func.sum(usage.c[name]).label(name) for name in COUNTS))
        query = query.where(
            usage.c.day.between(since, until), is_under(usage.c.prefix, caller.prefix)
        )
        if caller.key and caller.key.role is not KeyRole.MANAGE:
            query = query.where(usage.c.key == caller.name)
        query = query.group_by(*groups).order_by(*groups).offset(offset).limit(limit)
        with self._database.transaction(writes=False) as db:
            return [UsageRow(**row._mapping) for row in db.execute(query)]
