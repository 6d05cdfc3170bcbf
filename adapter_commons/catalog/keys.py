"""Scoped keys. A secret has 256 random bits, so a plain hash is all that it needs.

A key has a row for each secret that it has had. All but the newest have `rotated_at`.
"""

import hashlib
import secrets
import time
from collections.abc import Callable, Mapping
from math import ceil

from sqlalchemy import Connection, func, select

from adapter_commons.catalog import events, purges, upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.reports import Action
from adapter_commons.catalog.schema import admin_keys, keys, quotas
from adapter_commons.errors import ConflictError, NotFoundError, quote
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.keys import Key, KeyTerms, KeyUpdate
from adapter_commons.identity.names import is_name

# It tells our keys from others, for a replica that has not heard of one yet, and for scanners.
SECRET_START = "ask_"


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def changes(self, since: int = 0) -> tuple[int, dict[str, Key]]:
        """The newest revision, and by their hash the keys changed after `since`."""
        with self._database.transaction(writes=False) as db:
            if (revision := newest_revision(db)) <= since:
                return revision, {}
            return revision, read(db, since)

    def create(self, terms: KeyTerms, actor: str) -> tuple[str, Key]:
        """Returns the secret, which is kept nowhere."""
        secret = new_secret()
        with upgrades.changing(self._database) as db:
            tenancy = purges.floor_of(db, terms.prefix).revision
            key = Key(**terms.model_dump(), created_at=int(time.time()), tenancy=tenancy)
            _insert(db, hash_of(secret), key)
            events.record(db, Caller(actor), Action.CREATE_KEY, key.name, None, key.model_dump())
        return secret, key

    def rotate(self, name: str, overlap_seconds: float, actor: str) -> tuple[str, int]:
        """The new secret, and when the last of the earlier secrets stops working."""
        secret = new_secret()

        def rotate(db: Connection) -> int:
            key, end = _newest(db, name), end_of_overlap(overlap_seconds)
            if key.has_expired:
                raise ConflictError(f"{quote(name)} has expired; first give it a later expiry")

            def replaced(old: Key) -> Key:
                rotated_at = old.rotated_at or int(time.time())
                return old.ending_by(end).model_copy(update={"rotated_at": rotated_at})

            old = _change(db, name, Action.ROTATE_KEY, actor, replaced)
            _insert(db, hash_of(secret), key)
            return old.expires_at or end

        return secret, upgrades.change(self._database, rotate, is_urgent=True)

    def update(self, name: str, update: KeyUpdate, actor: str) -> Key:
        with upgrades.changing(self._database) as db:
            return _change(db, name, Action.UPDATE_KEY, actor, update.applied_to)

    def revoke(self, name: str, actor: str) -> Key:
        return upgrades.change(self._database, lambda db: revoke(db, name, actor), is_urgent=True)

    def note_uses(self, times: Mapping[str, int]) -> None:
        """By the hashes of secrets. Replicas need not hear of it."""
        with self._database.transaction() as db:
            for digest, used_at in times.items():
                is_later = func.coalesce(keys.c.last_used_at, 0) < used_at
                own = keys.update().filter_by(hash=digest).where(is_later)
                db.execute(own.values(last_used_at=used_at))

    def uses(self) -> dict[str, int]:
        query = select(keys.c.hash, keys.c.last_used_at).where(keys.c.last_used_at.is_not(None))
        with self._database.transaction(writes=False) as db:
            return {row.hash: row.last_used_at for row in db.execute(query)}

    def adopt(self, others: Mapping[str, Key]) -> None:
        """From another catalog, by their hash."""
        with upgrades.changing(self._database) as db:
            for digest in others.keys() - set(db.scalars(select(keys.c.hash))):
                _insert(db, digest, others[digest])


def read(db: Connection, since: int = 0) -> dict[str, Key]:
    rows = db.execute(select(keys).where(keys.c.revision > since))
    return {row.hash: Key(**row.terms) for row in rows}


def revoke(db: Connection, name: str, actor: str) -> Key:
    """All its secrets."""
    now = {"revoked_at": int(time.time())}
    return _change(db, name, Action.REVOKE_KEY, actor, lambda key: key.model_copy(update=now))


def rewrite(db: Connection, digest: str, key: Key) -> None:
    values = {"name": key.name, "terms": key.model_dump(), "revision": newest_revision(db) + 1}
    db.execute(keys.update().filter_by(hash=digest).values(values))


def check_is_valid(db: Connection, caller: Caller) -> None:
    """In a change's own transaction, since its key may have been revoked while it was prepared."""
    if caller.key_hash:
        Key(**db.execute(select(keys).filter_by(hash=caller.key_hash)).one().terms).check_is_valid()


def new_secret() -> str:
    return SECRET_START + secrets.token_urlsafe(32)


def hash_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def end_of_overlap(seconds: float) -> int:
    """An overlap of 0 has ended already, even by a clock that lags."""
    return ceil(time.time() + seconds) if seconds else 1


def newest_revision(db: Connection) -> int:
    """It orders all changes of keys, of the admin key and of tenants' quotas."""
    newest = (select(func.max(t.c.revision)).scalar_subquery() for t in (keys, admin_keys, quotas))
    return max(each or 0 for each in db.execute(select(*newest)).one())


def _change(
    db: Connection, name: str, action: Action, actor: str, edit: Callable[[Key], Key]
) -> Key:
    """Edits the row of each secret. Returns what has become of the newest."""
    before = _newest(db, name)
    for digest, key in _unrevoked(db, name).items():
        if (edited := edit(key)) != key:
            rewrite(db, digest, edited)
    if (after := edit(before)) != before:
        events.record(db, Caller(actor), action, name, before.model_dump(), after.model_dump())
    return after


def _insert(db: Connection, digest: str, key: Key) -> None:
    in_use = (old for old in _unrevoked(db, key.name).values() if not old.rotated_at)
    if not (key.revoked_at or key.rotated_at) and any(in_use):
        raise ConflictError(f"a key is named {quote(key.name)}; revoke it, or choose another name")
    values = {"hash": digest, "name": key.name, "terms": key.model_dump()}
    db.execute(keys.insert().values(**values, revision=newest_revision(db) + 1))


def _newest(db: Connection, name: str) -> Key:
    for key in _unrevoked(db, name).values():
        if not key.rotated_at:
            return key
    raise NotFoundError(f"no key in use is named {quote(name)}; GET /v1/keys lists them")


def _unrevoked(db: Connection, name: str) -> dict[str, Key]:
    rows = db.execute(select(keys).filter_by(name=name)) if is_name(name) else ()
    return {row.hash: Key(**row.terms) for row in rows if row.terms["revoked_at"] is None}
