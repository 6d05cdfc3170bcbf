"""Adapters that are checked and stored, and wait for `apply` to make versions of them.

So `apply` knows that every source is sound before it changes a name. A draft belongs to the prefix
of the key that made it, and any replica can use it.
"""

import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select, tuple_

from adapter_commons.catalog import copies, upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.keys import check_is_valid
from adapter_commons.catalog.quota import check_fits_alone
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.requests import MAX_DECLARED
from adapter_commons.catalog.rows import as_row, from_row
from adapter_commons.catalog.schema import draft_parts, drafts
from adapter_commons.errors import ConflictError
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.callers import Caller

KEPT_SECONDS = 24 * 3600


class Draft(NamedTuple):
    adapter: Adapter
    # Where its files came from.
    source: str


class Drafts:
    """The methods that delete drafts return the digests that may no longer be needed."""

    def __init__(self, database: Database, keep_versions: int, *, has_bucket: bool) -> None:
        self._database, self._keep_versions, self._has_bucket = database, keep_versions, has_bucket

    def put(self, name: str, mark: str, draft: Draft, caller: Caller) -> set[str]:
        """A prefix's oldest drafts go when no `apply` within the quotas could use them all."""
        own, adapter = {"prefix": caller.prefix, "mark": mark}, draft.adapter
        values = {"name": name, "adapter": as_row(adapter), "size_bytes": adapter.size_bytes}
        values |= {"source": draft.source, "created_at": int(time.time())}
        parts = {part.digest for part in adapter.stored}
        check_fits_alone(caller, adapter.size_bytes)
        with upgrades.changing(self._database) as db:
            check_is_valid(db, caller)
            surplus = drafts.c.mark.in_([mark, *self._surplus(db, mark, adapter, caller)])
            is_own = drafts.c.prefix == caller.prefix
            freed = delete(db, is_own & surplus, has_bucket=self._has_bucket)
            if self._has_bucket:
                copies.require(db, parts)
            db.execute(drafts.insert().values(**own, **values))
            db.execute(draft_parts.insert(), [own | {"digest": digest} for digest in parts])
        return freed

    def _surplus(self, db: Connection, mark: str, new: Adapter, caller: Caller) -> Iterator[str]:
        names = (quota.max_adapters for quota in caller.quotas if quota.max_adapters is not None)
        most = min([2 * MAX_DECLARED, *(count * (self._keep_versions + 1) for count in names)])
        others = select(drafts.c.mark, drafts.c.size_bytes).filter_by(prefix=caller.prefix)
        others = others.where(drafts.c.mark != mark).order_by(drafts.c.created_at.desc())
        total = new.size_bytes
        for at, row in enumerate(db.execute(others).all(), 1):
            total += row.size_bytes
            if at >= most or (caller.max_bytes is not None and total > caller.max_bytes):
                yield row.mark

    def read(self, prefix: str) -> dict[str, Draft]:
        """By their marks."""
        with upgrades.reading(self._database, long=True) as db:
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


def require(db: Connection, before: Entry | None, after: Entry | None) -> None:
    """Only a draft or a version keeps the files of a new version from collection."""
    new = set(after.digests if after else ()) - set(before.digests if before else ())
    if not all(copies.is_referenced(db, digest) for digest in new):
        raise ConflictError("a draft has expired or made room for newer ones")


def delete(db: Connection, chosen: ColumnElement[bool], *, has_bucket: bool) -> set[str]:
    ids = select(drafts.c.prefix, drafts.c.mark).where(chosen)
    is_theirs = tuple_(draft_parts.c.prefix, draft_parts.c.mark).in_(ids)
    freed = set(db.scalars(select(draft_parts.c.digest).where(is_theirs)))
    db.execute(draft_parts.delete().where(is_theirs))
    db.execute(drafts.delete().where(chosen))
    if has_bucket:
        copies.release(db, freed)
    return freed
