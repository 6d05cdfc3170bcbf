"""The record of what a bucket holds. It stands in for the file locks of a local store.

A copy is uploading, then stored, then doomed, and never goes back. Versions may refer only to a
stored copy, and only a doomed one is deleted. Content that is added again gets a new key, so a
delete that arrives late can never hit it.
"""

import secrets
from collections.abc import Collection, Iterable
from enum import StrEnum

from sqlalchemy import BigInteger, Connection, String, and_, cast, func, select

from adapter_commons.catalog import upgrades
from adapter_commons.catalog.connections import Database, in_parts
from adapter_commons.catalog.schema import HAS_PARTS, copies, draft_parts, versions
from adapter_commons.errors import OutageError

# How long a copy outlives its last version, and the last word from a replica that uses it.
GRACE_SECONDS = 30
_SWEPT_AT_ONCE = 200
_NOW = cast(func.extract("epoch", func.now()), BigInteger)


class State(StrEnum):
    UPLOADING = "uploading"
    STORED = "stored"
    DOOMED = "doomed"


_LIVE = copies.c.state != State.DOOMED


class Copies:
    def __init__(self, database: Database) -> None:
        self._database = database

    def claim(self, digest: str) -> str:
        """The key to upload to. It is safe for the grace time, and for as long as it is swept."""
        with upgrades.changing(self._database) as db:
            key: str | None = db.scalar(select(copies.c.key).filter_by(digest=digest).where(_LIVE))
            if key is None:
                key = f"{digest}-{secrets.token_hex(4)}"
                db.execute(copies.insert().values(key=key, digest=digest, state=State.UPLOADING))
            release(db, [digest])
            return key

    def mark_stored(self, key: str) -> bool:
        """False if the claim ran out during the upload."""
        with self._database.transaction() as db:
            marked = copies.update().where(copies.c.key == key, _LIVE).values(state=State.STORED)
            return bool(db.execute(marked).rowcount)

    def keep(self, digest: str, seconds: int) -> None:
        """For so long, it stays without a version, and without a replica that holds it."""
        with self._database.transaction() as db:
            own = copies.update().filter_by(digest=digest).where(_LIVE)
            db.execute(own.values(keep_until=_NOW + seconds))

    def key(self, digest: str) -> str | None:
        with self._database.transaction(writes=False) as db:
            return _stored_key(db, digest)

    def sweep(self, in_use: Collection[str], *, may_doom: bool) -> list[str]:
        """Keep what this replica uses, and return keys to delete and then `forget`.

        Only a replica that knows the catalog's revision can tell which copies have no version.
        """
        later, doomed = {"keep_until": _NOW + GRACE_SECONDS}, []
        with self._database.transaction() as db:
            ending = (copies.c.keep_until < _NOW + GRACE_SECONDS) & _LIVE
            db.execute(copies.update().where(ending, copies.c.digest.in_(in_use)).values(later))
            due = select(copies).where(copies.c.keep_until < _NOW).limit(_SWEPT_AT_ONCE)
            for copy in db.execute(due).all() if may_doom and upgrades.is_known(db) else ():
                change = copies.update().where(copies.c.key == copy.key)
                if copy.state != State.DOOMED and is_referenced(db, copy.digest):
                    db.execute(change.values(keep_until=None))
                else:
                    # It is due again later, in case this replica dies before it has deleted it.
                    db.execute(change.values(state=State.DOOMED, **later))
                    doomed.append(copy.key)
        return doomed

    def doom(self, digests: Collection[str]) -> list[str]:
        """As `sweep`, for those that nothing refers to, without their grace time."""
        doomed = []
        for digest in digests:
            with upgrades.changing(self._database) as db:
                if (key := _stored_key(db, digest)) and not is_referenced(db, digest):
                    change = copies.update().filter_by(key=key)
                    db.execute(change.values(state=State.DOOMED, keep_until=_NOW + GRACE_SECONDS))
                    doomed.append(key)
        return doomed

    def keys(self) -> set[str]:
        with self._database.transaction(writes=False, long=True) as db:
            return set(db.scalars(select(copies.c.key)))

    def forget(self, keys: Collection[str]) -> None:
        with self._database.transaction() as db:
            for part in in_parts(keys):
                db.execute(copies.delete().where(copies.c.key.in_(part)))


def is_referenced(db: Connection, digest: str) -> bool:
    as_a_part = and_(HAS_PARTS, cast(versions.c.parts, String).contains(digest))
    as_a_draft = draft_parts.c.digest == digest
    return any(
        db.scalar(select(func.count()).where(found))
        for found in (versions.c.digest == digest, as_a_part, as_a_draft)
    )


def require(db: Connection, digests: Iterable[str]) -> None:
    """Raises unless all are stored. It belongs in the transaction that makes their version."""
    if not all(_stored_key(db, digest) for digest in digests):
        raise OutageError("its files were collected meanwhile, and nothing was changed; try again")


def release(db: Connection, digests: Collection[str]) -> None:
    """Have them looked at after the grace time: they may have no version by then."""
    for part in in_parts(digests):
        released = copies.update().where(copies.c.digest.in_(part), _LIVE)
        db.execute(released.values(keep_until=_NOW + GRACE_SECONDS))


def _stored_key(db: Connection, digest: str) -> str | None:
    key: str | None = db.scalar(select(copies.c.key).filter_by(digest=digest, state=State.STORED))
    return key
