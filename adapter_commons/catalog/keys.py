"""Scoped keys. A secret has 256 random bits, so a plain hash is all that it needs."""

import hashlib
import secrets
import time
from collections.abc import Mapping

from sqlalchemy import Connection, func, select

from adapter_commons.catalog import events, upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.reports import Action
from adapter_commons.catalog.schema import keys
from adapter_commons.errors import ConflictError, NotFoundError, quote
from adapter_commons.identity.callers import Caller, Key, KeyTerms
from adapter_commons.identity.names import is_name

# It tells our keys from others, for a replica that has not heard of one yet, and for scanners.
SECRET_START = "ask_"


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def changes(self, since: int = 0) -> tuple[int, dict[str, Key]]:
        """The newest revision, and by their hash the keys changed after `since`."""
        with self._database.transaction(writes=False) as db:
            if (revision := _newest_revision(db)) <= since:
                return revision, {}
            rows = db.execute(select(keys).where(keys.c.revision > since))
            return revision, {row.hash: Key(**row.terms) for row in rows}

    def create(self, terms: KeyTerms, actor: str) -> tuple[str, Key]:
        """Returns the secret, which is kept nowhere."""
        secret = SECRET_START + secrets.token_urlsafe(32)
        key = Key(**terms.model_dump(), created_at=int(time.time()))
        with upgrades.changing(self._database) as db:
            _insert(db, hash_of(secret), key)
            events.record(db, Caller(actor), Action.CREATE_KEY, key.name, None, key.model_dump())
        return secret, key

    def revoke(self, name: str, actor: str) -> Key:
        def revoke(db: Connection) -> Key:
            for digest, key in _unrevoked(db, name).items():
                revoked = key.model_copy(update={"revoked_at": int(time.time())})
                states = key.model_dump(), revoked.model_dump()
                change = keys.update().filter_by(hash=digest)
                db.execute(change.values(terms=states[1], revision=_newest_revision(db) + 1))
                events.record(db, Caller(actor), Action.REVOKE_KEY, name, *states)
                return revoked
            raise NotFoundError(f"no key in use is named {quote(name)}; GET /v1/keys lists them")

        return upgrades.change(self._database, revoke, is_urgent=True)

    def adopt(self, others: Mapping[str, Key]) -> None:
        """From another catalog, by their hash."""
        with upgrades.changing(self._database) as db:
            for digest in others.keys() - set(db.scalars(select(keys.c.hash))):
                _insert(db, digest, others[digest])


def check_is_valid(db: Connection, caller: Caller) -> None:
    """In a change's own transaction, since its key may have been revoked while it was prepared."""
    if caller.key_hash:
        Key(**db.execute(select(keys).filter_by(hash=caller.key_hash)).one().terms).check_is_valid()


def hash_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _insert(db: Connection, digest: str, key: Key) -> None:
    if key.revoked_at is None and _unrevoked(db, key.name):
        raise ConflictError(f"a key is named {quote(key.name)}; revoke it, or choose another name")
    values = {"hash": digest, "name": key.name, "terms": key.model_dump()}
    db.execute(keys.insert().values(**values, revision=_newest_revision(db) + 1))


def _unrevoked(db: Connection, name: str) -> dict[str, Key]:
    rows = db.execute(select(keys).filter_by(name=name)) if is_name(name) else ()
    return {row.hash: Key(**row.terms) for row in rows if row.terms["revoked_at"] is None}


def _newest_revision(db: Connection) -> int:
    return db.scalar(select(func.max(keys.c.revision))) or 0
