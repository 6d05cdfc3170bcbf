"""The scoped keys' copy in memory, so that checking one needs no query."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from adapter_commons.catalog.keys import hash_of
from adapter_commons.errors import BusyError, UnauthorizedError
from adapter_commons.identity.callers import Caller, Key


class Keyring:
    def __init__(self) -> None:
        self.revision = 0
        self._keys: dict[str, Key] = {}
        self._running: Counter[str] = Counter()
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
        if not (key := self._keys.get(hash_of(secret))):
            return None
        if key.revoked_at is not None or key.has_expired:
            state = "has expired" if key.revoked_at is None else "was revoked"
            raise UnauthorizedError(f"this key {state}; ask for a new one")
        return Caller(key.name, key)

    @contextmanager
    def running(self, key: Key) -> Iterator[None]:
        """One more request of that key, unless it has as many as it may."""
        if key.max_running is not None and self._running[key.name] >= key.max_running:
            raise BusyError(
                f"this key may run {key.max_running} requests at once; try again when one has ended"
            )
        self._running[key.name] += 1
        try:
            yield
        finally:
            self._running[key.name] -= 1
