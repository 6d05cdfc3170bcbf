"""Requests and tokens by key, model and day."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    FromClause,
    Select,
    Subquery,
    cast,
    func,
    literal,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

from adapter_commons.catalog import keys, purges
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.prefixes import is_under, own_rows
from adapter_commons.catalog.reports import TenantUsage, UsageRow
from adapter_commons.catalog.schema import names, usage
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.keys import KeyRole

logger = logging.getLogger(__name__)

# In place of `model`, for requests that are counted together. No adapter can have this name.
OTHER_MODELS = "_other"
GROUPS = ("day", "key", "prefix", "model")
COUNTS = ("requests", "prompt_tokens", "completion_tokens")


@dataclass(frozen=True)
class UsageQuery:
    caller: Caller
    # Both days count.
    since: date = date.min
    until: date = date.max
    # Only the rows with this prefix.
    tenant: str | None = None
    # Rows that `Totals.write` has not taken yet. They count too.
    unwritten: Sequence[Mapping[str, Any]] = ()
    # Only the rows that this prefix `concerns`.
    under: str = ""


class Totals:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Each row has its writer's whole counts so far."""
        if rows:
            with self._database.transaction() as db:
                _upsert(db, list(_without_purged(db, rows)))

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

    def read(self, asked: UsageQuery, offset: int, limit: int) -> list[UsageRow]:
        """Summed over the writers."""
        with self._database.transaction(writes=False) as db:
            rows = db.execute(_summed(db, asked, GROUPS).offset(offset).limit(limit))
            return [UsageRow(**row._mapping) for row in rows]

    def by_tenant(self, asked: UsageQuery) -> list[TenantUsage]:
        with self._database.transaction(writes=False) as db:
            rows = db.execute(_summed(db, asked, ["prefix"]))
            return [TenantUsage(**row._mapping) for row in rows]


def concerns(rows: FromClause, prefix: str) -> ColumnElement[bool]:
    """The rows of the keys under the prefix, and those of other callers for its names."""
    # SQLite's LIKE would ignore case.
    both = "+" + rows.c.prefix + "+" + rows.c.model
    return func.replace(both, f"+{prefix}", "") != both


def erase(db: Connection, prefix: str) -> None:
    """Other callers keep their counts for the prefix's names, without those names."""
    db.execute(usage.delete().where(is_under(db, usage.c.prefix, prefix)))
    others = db.execute(select(usage).where(concerns(usage, prefix))).mappings().all()
    db.execute(usage.delete().where(concerns(usage, prefix)))
    _upsert(db, list(map(_nameless, others)))


def _upsert(db: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        new = (sqlite if db.dialect.name == "sqlite" else postgresql).insert(usage)
        counts = {name: new.excluded[name] for name in COUNTS}
        db.execute(new.on_conflict_do_update(index_elements=usage.primary_key, set_=counts), rows)


def _without_purged(
    db: Connection, rows: Sequence[Mapping[str, Any]]
) -> Iterator[Mapping[str, Any]]:
    """A replica that was cut off during a purge must not bring the tenant's rows back."""
    purged = purges.after(db, -1)
    tenants = {row["prefix"] for row in rows if purged.covers(row["prefix"])}
    gone = tenants and tenants - {key.prefix for key in keys.read(db).values()}
    for row in rows:
        used = (part.partition("@")[0] for part in row["model"].split("+"))
        if row["prefix"] in gone:
            logger.warning("This usage of a purged tenant is not stored: %s", dict(row))
        elif any(purged.covers(name) and not _exists(db, name) for name in used):
            yield _nameless(row)
        else:
            yield row


def _exists(db: Connection, name: str) -> bool:
    return bool(db.scalar(select(names.c.name).filter_by(name=name)))


def _nameless(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Later counts of the same row still replace it."""
    writer = hashlib.sha256(f"{row['writer']} {row['model']}".encode()).hexdigest()[:32]
    return {**row, "model": OTHER_MODELS, "writer": writer}


def _summed(db: Connection, asked: UsageQuery, by: Sequence[str]) -> Select[Any]:
    caller = asked.caller
    rows = own_rows(db, select(usage), usage.c.prefix, caller.prefix)
    if own := [row for row in asked.unwritten if caller.sees(row["prefix"])]:
        rows = _as_if_written(db, rows, own)
    groups = [rows.c[name] for name in by]
    query = select(*groups, *(func.sum(rows.c[name]).label(name) for name in COUNTS))
    query = query.where(rows.c.day.between(asked.since, asked.until))
    if asked.tenant is not None:
        query = query.where(rows.c.prefix == asked.tenant)
    if asked.under:
        query = query.where(concerns(rows, asked.under))
    if caller.key and caller.key.role is not KeyRole.MANAGE:
        query = query.where(rows.c.key == caller.name)
    return query.group_by(*groups).order_by(*groups)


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
