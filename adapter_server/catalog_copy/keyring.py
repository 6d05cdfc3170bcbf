"""The scoped keys' copy in memory, so that checking one needs no query."""

from collections.abc import Mapping

from adapter_commons.catalog.keys import hash_of
from adapter_commons.identity.callers import Caller, Key


class Keyring:
    def __init__(self) -> None:
        self.revision = 0
        self._keys: dict[str, Key] = {}
        # It stays set when the last key is revoked, or that would open every name to everyone.
        self.was_used = False

    def apply(self, revision: int, changes: Mapping[str, Key], *, is_whole: bool) -> None:
        if is_whole:
            self._keys.clear()
        self._keys.update(changes)
        self.revision = revision
        self.was_used |= bool(changes)

    def listed(self) -> list[Key]:
        return sorted(self._keys.values(), key=lambda key: (key.name, key.revoked_at is None))

    def caller(self, secret: str) -> Caller | None:
        """None for a secret that is unknown here."""
        if not (key := self._keys.get(key_hash := hash_of(secret))):
            return None
        key.check_is_valid()
        return Caller(key.name, key, key_hash)
