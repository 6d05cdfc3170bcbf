"""Deletes all that the catalog has of one tenant."""

from dataclasses import dataclass
from functools import partial

from sqlalchemy import ColumnElement, Connection, String, cast, func, select

from adapter_commons.catalog import (
    copies,
    drafts,
    events,
    histories,
    keys,
    purges,
    quota,
    removals,
    schema,
    totals,
    upgrades,
)
from adapter_commons.catalog.connections import Database, in_parts
from adapter_commons.catalog.prefixes import is_under
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.reports import KEY_ACTIONS, Action, Belongings
from adapter_commons.catalog.schema import names, versions
from adapter_commons.identity.adapter import versions_in
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.keys import PURGED_KEY, Key


@dataclass(frozen=True)
class Erasure:
    database: Database
    has_bucket: bool

    def survey(self, prefix: str) -> Belongings:
        with upgrades.reading(self.database, long=True) as db:
            return _survey(db, prefix)

    def revoke_keys(self, prefix: str, actor: str) -> None:
        def revoke(db: Connection) -> None:
            for name in {key.name for key in _keys(db, prefix).values() if not key.revoked_at}:
                keys.revoke(db, name, actor)

        upgrades.change(self.database, revoke, is_urgent=True)

    def erase(self, prefix: str, actor: str) -> tuple[Belongings, set[str]]:
        """What is gone, and the digests that may no longer be needed."""
        erase = partial(self._erase, prefix=prefix, actor=actor)
        return upgrades.change(self.database, erase, is_urgent=True, long=True)

    def finish(self, prefix: str) -> None:
        """All the files that `erase` has named are gone."""
        done = schema.purges.update().filter_by(prefix_hash=purges.hash_of(prefix))
        upgrades.change(
            self.database, lambda db: db.execute(done.values(pending=[])), is_urgent=True
        )

    def _erase(self, db: Connection, prefix: str, actor: str) -> tuple[Belongings, set[str]]:
        gone, under = _survey(db, prefix), partial(is_under, db, prefix=prefix)
        freed = {digest for entry in _entries(db, prefix) for digest in entry.digests}
        freed |= drafts.delete(db, under(schema.drafts.c.name), has_bucket=self.has_bucket)
        # These two rows come first, so that no id and no revision is given out again.
        counts = {"adapters": len(gone.adapters), "keys": len(gone.keys)}
        events.record(db, Caller(actor), Action.PURGE, "", counts, None)
        last = db.scalar(select(func.max(names.c.last_version)).where(under(names.c.name)))
        revision = histories.newest_revision(db) + 1
        last = max(last or 0, removals.take_floors(db, prefix))
        pending = purges.record(db, purges.hash_of(prefix), last, revision, freed)
        for chosen in _events(db, prefix):
            db.execute(schema.events.delete().where(chosen))
        for table in (schema.tallies, schema.timeline, versions, names):
            db.execute(table.delete().where(under(table.c.name)))
        quota.erase(db, prefix)
        for digest in _keys(db, prefix):
            keys.rewrite(db, digest, PURGED_KEY)
            db.execute(schema.keys.update().filter_by(hash=digest).values(last_used_at=None))
        totals.erase(db, prefix)
        _forget_comparisons(db, prefix)
        if self.has_bucket:
            copies.release(db, freed)
        return gone, pending


def _survey(db: Connection, prefix: str) -> Belongings:
    entries = _entries(db, prefix)
    count = select(func.count()).select_from(schema.events)
    requests = select(func.sum(schema.usage.c.requests))
    return Belongings(
        prefix=prefix,
        adapters=sorted(entry.name for entry in entries),
        versions=sum(len(entry.versions) for entry in entries),
        size_bytes=sum(entry.size_bytes for entry in entries),
        keys=sorted({key.name for key in _keys(db, prefix).values()}),
        events=sum(db.scalar(count.where(chosen)) or 0 for chosen in _events(db, prefix)),
        requests=db.scalar(requests.where(totals.concerns(schema.usage, prefix))) or 0,
        shared=sorted(entry.name for entry in entries if entry.release.shared),
        declared=sorted(db.scalars(histories.DECLARED.where(is_under(db, names.c.name, prefix)))),
        derived=_derived(db, prefix),
    )


def _derived(db: Connection, prefix: str) -> list[str]:
    """Other names' merges and pairs of the tenant's versions, and those that were made of them."""
    made = select(versions.c.name, versions.c.number, versions.c.made_from).where(
        versions.c.made_from.is_not(None), ~is_under(db, versions.c.name, prefix)
    )
    parts = {f"{name}@{number}": versions_in(text) for name, number, text in db.execute(made)}
    found = {each for each in parts if any(part.startswith(prefix) for part in parts[each])}
    while more := {each for each in parts.keys() - found if found.intersection(parts[each])}:
        found |= more
    return sorted(found)


def _entries(db: Connection, prefix: str) -> list[Entry]:
    found = histories.read_all(db, is_under(db, names.c.name, prefix)).values()
    return [history.kept for history in found if history.kept]


def _keys(db: Connection, prefix: str) -> dict[str, Key]:
    return {digest: key for digest, key in keys.read(db).items() if key.prefix.startswith(prefix)}


def _events(db: Connection, prefix: str) -> list[ColumnElement[bool]]:
    """Another tenant may have had a key of the same name, so an event's content decides."""
    table = schema.events
    is_of_a_key = table.c.action.in_(KEY_ACTIONS) & ~is_under(db, table.c.name, prefix)
    is_theirs = cast(table.c.after, String).contains(f'"prefix": "{prefix}', autoescape=True)
    rows = db.execute(select(table.c.id, table.c.after).where(is_of_a_key, is_theirs))
    # SQLite's LIKE ignores case.
    ids = [id for id, after in rows if after["prefix"].startswith(prefix)]
    return [is_under(db, table.c.name, prefix), *map(table.c.id.in_, in_parts(ids))]


def _forget_comparisons(db: Connection, prefix: str) -> None:
    """Those of other names against the tenant's."""
    mentions = cast(versions.c.comparison, String).contains(prefix, autoescape=True)
    query = select(versions.c.name, versions.c.number, versions.c.comparison).where(mentions)
    for name, number, comparison in db.execute(query).all():
        # In a mix, a name comes behind its weight.
        parts = comparison["against"].replace("*", "+").split("+")
        if any(part.startswith(prefix) for part in parts):
            own = versions.update().filter_by(name=name, number=number)
            db.execute(own.values(comparison=None))
            revision = histories.newest_revision(db) + 1
            db.execute(names.update().filter_by(name=name).values(revision=revision))
