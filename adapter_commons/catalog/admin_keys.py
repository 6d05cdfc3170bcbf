"""The admin key's secrets, once it has been rotated.

The secrets that have followed one another are a *family*. A server takes the family of its
`--admin-key`, so a restart with an unrelated key shuts out all earlier secrets.
"""

import hashlib
import time
from collections.abc import Mapping
from functools import cached_property
from secrets import compare_digest
from typing import NamedTuple

from sqlalchemy import Connection, select

from adapter_commons.catalog import events, keys, upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.reports import Action
from adapter_commons.catalog.schema import admin_keys
from adapter_commons.errors import UnauthorizedError
from adapter_commons.identity.callers import ADMIN


class AdminSecret(NamedTuple):
    family: str
    expires_at: int | None


# By their hashes.
AdminSecrets = Mapping[str, AdminSecret]


class GivenAdminKey:
    """A server's `--admin-key`."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def admits(self, sent: str, known: AdminSecrets) -> bool:
        """Raises for a secret of its family that has expired."""
        own = known.get(self.hash_among(known)) if known else None
        if compare_digest(sent.encode("latin-1"), self._secret.encode()):
            found = own
        elif not (own and (found := known.get(keys.hash_of(sent))) and found.family == own.family):
            return False
        if found and found.expires_at and found.expires_at <= time.time():
            raise UnauthorizedError("this key was replaced by a rotation; use the new admin key")
        return True

    def hash_among(self, known: AdminSecrets) -> str:
        """It may itself have come from a rotation."""
        return plain if (plain := keys.hash_of(self._secret)) in known else self._slow_hash

    @cached_property
    def _slow_hash(self) -> str:
        """A person may have chosen the secret, so the catalog must not make guessing it cheap."""
        return hashlib.scrypt(self._secret.encode(), salt=b"admin key", n=2**14, r=8, p=1).hex()


class AdminKeys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self) -> AdminSecrets:
        with self._database.transaction(writes=False) as db:
            return _read(db)

    def rotate(self, given: GivenAdminKey, overlap_seconds: float) -> tuple[str, int]:
        """The new secret, and when the last of the earlier ones stops working."""
        secret = keys.new_secret()

        def rotate(db: Connection) -> int:
            known, end = _read(db), keys.end_of_overlap(overlap_seconds)
            own = given.hash_among(known)
            family = known.setdefault(own, AdminSecret(own, None)).family
            for digest, old in known.items():
                if old.family == family and (old.expires_at is None or old.expires_at > end):
                    _write(db, digest, AdminSecret(family, end))
            _write(db, keys.hash_of(secret), AdminSecret(family, None))
            events.record(db, ADMIN, Action.ROTATE_KEY, ADMIN.name, None, {"expires_at": end})
            return end

        return secret, upgrades.change(self._database, rotate, is_urgent=True)

    def adopt(self, others: AdminSecrets) -> None:
        """From another catalog, the families that are new here."""
        with upgrades.changing(self._database) as db:
            families = {secret.family for secret in _read(db).values()}
            for digest, secret in others.items():
                if secret.family not in families:
                    _write(db, digest, secret)


def _read(db: Connection) -> dict[str, AdminSecret]:
    rows = db.execute(select(admin_keys))
    return {row.hash: AdminSecret(row.family, row.expires_at) for row in rows}


def _write(db: Connection, digest: str, secret: AdminSecret) -> None:
    revision = keys.newest_revision(db) + 1
    db.execute(admin_keys.delete().filter_by(hash=digest))
    db.execute(admin_keys.insert().values(hash=digest, revision=revision, **secret._asdict()))
