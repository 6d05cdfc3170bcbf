"""Adapters that are checked and stored, and wait for `apply` to make versions of them.

So `apply` knows that every source is sound before it changes a name. A draft belongs to the prefix
of the key that made it, and any replica can use it.
"""

import time
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from adapter_commons.catalog import copies, upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.keys import check_is_valid
from adapter_commons.catalog.requests import MAX_DECLARED
from adapter_commons.catalog.rows import as_row, from_row
from adapter_commons.catalog.schema import drafts
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.callers import Caller

KEPT_SECONDS = 24 * 3600


class Draft(NamedTuple):
    adapter: Adapter
    # Where its files came from.
    source: str


class Drafts:
    """The methods that delete drafts return the digests that may no longer be needed."""

    def __init__(self, database: Database, *, has_bucket: bool) -> None:
        self._database, self._has_bucket = database, has_bucket

    def put(self, mark: str, draft: Draft, caller: Caller) -> set[str]:
        """A prefix's oldest drafts go when all of them would be over the caller's `max_bytes`."""
        is_own, adapter = drafts.c.prefix == caller.prefix, draft.adapter
        values = {"adapter": as_row(adapter), "size_bytes": adapter.size_bytes}
        values |= {"source": draft.source, "created_at": int(time.time())}
        with upgrades.changing(self._database) as db:
            check_is_valid(db, caller)
            if self._has_bucket:
                copies.require(db, [part.digest for part in adapter.stored])
            others = select(drafts.c.mark, drafts.c.size_bytes).where(is_own, drafts.c.mark != mark)
            total, most, surplus = adapter.size_bytes, caller.max_bytes, [mark]
            for at, row in enumerate(db.execute(others.order_by(drafts.c.created_at.desc())), 1):
                total += row.size_bytes
                if at >= 2 * MAX_DECLARED or (most is not None and total > most):
                    surplus.append(row.mark)
            freed = delete(db, is_own & drafts.c.mark.in_(surplus), has_bucket=self._has_bucket)
            db.execute(drafts.insert().values(prefix=caller.prefix, mark=mark, **values))
        return freed

    def read(self, prefix: str) -> dict[str, Draft]:
        """By their marks."""
        with upgrades.reading(self._database) as db:
            rows = db.execute(select(drafts).filter_by(prefix=prefix))
            return {row.mark: Draft(from_row(row.adapter), row.source) for row in rows}

    def discard(self, prefix: str, marks: Collection[str]) -> set[str]:
        return self._delete((drafts.c.prefix == prefix) & drafts.c.mark.in_(marks))

    def expire(self) -> set[str]:
        return self._delete(drafts.c.created_at < int(time.time()) - KEPT_SECONDS)

    def _delete(self, chosen: ColumnElement[bool]) -> set[str]:
        with upgrades.reading(self._database) as db:
            if not db.execute(select(drafts.c.mark).where(chosen).limit(1)).first():
                return set()
        return upgrades.change(
            self._database,
            lambda db: delete(db, chosen, has_bucket=self._has_bucket),
            is_urgent=True,
        )


def digests(db: Connection, chosen: ColumnElement[bool]) -> set[str]:
    adapters = map(from_row, db.scalars(select(drafts.c.adapter).where(chosen)))
    return {part.digest for adapter in adapters for part in adapter.stored}


def delete(db: Connection, chosen: ColumnElement[bool], *, has_bucket: bool) -> set[str]:
    freed = digests(db, chosen)
    db.execute(drafts.delete().where(chosen))
    if has_bucket and freed:
        copies.release(db, freed)
    return freed
