"""Requests and tokens by key, model and day."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from sqlalchemy import JSON, ColumnElement, Connection, Subquery, cast, func, literal, select
from sqlalchemy.dialects import postgresql, sqlite

from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.prefixes import own_rows
from adapter_commons.catalog.reports import UsageRow
from adapter_commons.catalog.schema import usage
from adapter_commons.identity.callers import Caller, KeyRole

GROUPS = ("day", "key", "prefix", "model")
COUNTS = ("requests", "prompt_tokens", "completion_tokens")


class Totals:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Each row has its writer's whole counts so far."""
        if rows:
            with self._database.transaction() as db:
                new = (sqlite if db.dialect.name == "sqlite" else postgresql).insert(usage)
                counts = {name: new.excluded[name] for name in COUNTS}
                db.execute(
                    new.on_conflict_do_update(index_elements=usage.primary_key, set_=counts), rows
                )

    def rows(self) -> list[dict[str, Any]]:
        """All rows, in the form that `write` takes."""
        with self._database.transaction(writes=False, long=True) as db:
            return [dict(row._mapping) for row in db.execute(select(usage))]

    def most_used(self, since: date, limit: int) -> list[str]:
        """Values of `model`, by their number of requests."""
        query = select(usage.c.model).where(usage.c.day >= since).group_by(usage.c.model)
        query = query.order_by(func.sum(usage.c.requests).desc()).limit(limit)
        with self._database.transaction(writes=False) as db:
            return list(db.scalars(query))

    def read(
        self,
        caller: Caller,
        since: date,
        until: date,
        offset: int,
        limit: int,
        unwritten: Sequence[Mapping[str, Any]] = (),
    ) -> list[UsageRow]:
        """Summed over the writers, from `since` up to and including `until`.

        `unwritten` are rows that `write` has not taken yet. They count too.
        """
        with self._database.transaction(writes=False) as db:
            rows = own_rows(db, select(usage), usage.c.prefix, caller.prefix)
            if own := [row for row in unwritten if caller.sees(row["prefix"])]:
                rows = _as_if_written(db, rows, own)
            groups = [rows.c[name] for name in GROUPS]
            query = select(*groups, *(func.sum(rows.c[name]).label(name) for name in COUNTS))
            query = query.where(rows.c.day.between(since, until))
            if caller.key and caller.key.role is not KeyRole.MANAGE:
                query = query.where(rows.c.key == caller.name)
            query = query.group_by(*groups).order_by(*groups).offset(offset).limit(limit)
            return [UsageRow(**row._mapping) for row in db.execute(query)]


def _as_if_written(
    db: Connection, stored: Subquery, unwritten: Sequence[Mapping[str, Any]]
) -> Subquery:
    """A writer's counts only grow, so of two rows with the same key the larger is the newer."""
    text, fields = json.dumps(unwritten, default=str), list[ColumnElement[Any]]()
    if db.dialect.name == "sqlite":
        row = func.json_each(text).table_valued("value").c.value
        fields += (func.json_extract(row, f"$.{each.name}") for each in stored.c)
    else:
        row = func.json_array_elements(cast(literal(text), JSON)).table_valued("value").c.value
        fields += (cast(func.json_extract_path_text(row, c.name), c.type) for c in stored.c)
    both = select(stored).union_all(select(*fields)).subquery()
    key = [both.c[column.name] for column in usage.primary_key]
    newest = select(*key, *(func.max(both.c[name]).label(name) for name in COUNTS))
    return newest.group_by(*key).subquery()
