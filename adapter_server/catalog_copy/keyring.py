"""The keys' and quotas' copy in memory, so that checking a key needs no query."""

import time
from collections.abc import Mapping

from adapter_commons.catalog.admin_keys import AdminSecrets
from adapter_commons.catalog.keys import hash_of
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.keys import PURGED_KEY, Key
from adapter_commons.identity.names import prefixes_of
from adapter_commons.identity.quotas import TenantQuota


class Keyring:
    def __init__(self) -> None:
        self.revision = 0
        self._keys: dict[str, Key] = {}
        self.admin_secrets: AdminSecrets = {}
        self.quotas: Mapping[str, TenantQuota] = {}
        # It stays set when the last key is revoked, or that would open every name to everyone.
        self.was_used = False
        # When this replica has last let each secret in, by its hash.
        self.used_at: dict[str, int] = {}

    def apply(self, revision: int, changes: Mapping[str, Key], *, is_whole: bool) -> None:
        if is_whole:
            self._keys.clear()
        self._keys.update(changes)
        self.revision = revision
        self.was_used |= bool(changes)

    def secrets(self) -> dict[str, Key]:
        """By their hashes, without those of purged tenants."""
        return {digest: key for digest, key in self._keys.items() if key != PURGED_KEY}

    def is_revoked(self, caller: Caller) -> bool:
        """False again once its tenant is purged."""
        key = self._keys.get(caller.key_hash)
        return bool(key and key.revoked_at and key != PURGED_KEY)

    def caller(self, secret: str) -> Caller | None:
        """None for a secret that is unknown here."""
        if not (key := self._keys.get(key_hash := hash_of(secret))):
            return None
        key.check_is_valid()
        self.used_at[key_hash] = int(time.time())
        quotas = filter(None, map(self.quotas.get, prefixes_of(key.prefix)))
        return Caller(key.name, key, key_hash, tuple(quotas))
