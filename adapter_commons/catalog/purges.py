"""What stays of a tenant that was purged: a row with the hash of its prefix.

That row tells replicas to drop what they have under the prefix, and keeps its version numbers from
being used again. It does not say who the tenant was.
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from adapter_commons.catalog.schema import purges
from adapter_commons.identity.names import prefixes_of


class Floor(NamedTuple):
    last_version: int
    revision: int


class Purged:
    """Some purged prefixes."""

    def __init__(self, hashes: Iterable[str] = ()) -> None:
        self.hashes = frozenset(hashes)

    def __bool__(self) -> bool:
        return bool(self.hashes)

    def covers(self, name: str) -> bool:
        """`name` may be a prefix too."""
        return not self.hashes.isdisjoint(_hashes(name[: name.rfind("/") + 1]))


def hash_of(prefix: str) -> str:
    return hashlib.sha256(prefix.encode()).hexdigest()


def after(db: Connection, revision: int) -> Purged:
    return Purged(db.scalars(select(purges.c.prefix_hash).where(purges.c.revision > revision)))


def floor_of(db: Connection, name: str) -> Floor:
    """The highest version number and revision among the purges that cover the name or prefix."""
    highest = select(func.max(purges.c.last_version), func.max(purges.c.revision))
    number, revision = db.execute(highest.where(purges.c.prefix_hash.in_(_hashes(name)))).one()
    return Floor(number or 0, revision or 0)


def record(
    db: Connection, prefix_hash: str, last_version: int, revision: int, freed: Iterable[str] = ()
) -> set[str]:
    """Returns `freed`, with the digests that earlier purges of the prefix have had to leave."""
    pending = set(freed)
    if old := db.execute(select(purges).filter_by(prefix_hash=prefix_hash)).first():
        last_version, revision = max(last_version, old.last_version), max(revision, old.revision)
        pending.update(old.pending)
        db.execute(purges.delete().filter_by(prefix_hash=prefix_hash))
    row = {"prefix_hash": prefix_hash, "last_version": last_version, "revision": revision}
    db.execute(purges.insert().values(**row, pending=sorted(pending)))
    return pending


@lru_cache(1024)
def _hashes(name: str) -> tuple[str, ...]:
    return tuple(map(hash_of, prefixes_of(name)))
