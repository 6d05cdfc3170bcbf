"""Tells the catalog when each key was last used, and lists the keys with that."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import Any

from adapter_commons.catalog.keys import Keys
from adapter_commons.errors import StorageError
from adapter_commons.identity.keys import Key
from adapter_server.catalog_copy.keyring import Keyring
from adapter_server.replies import KeyInfo

_TICK_SECONDS, _PATIENCE_SECONDS = 2, 3
# A busy key costs one write in this time.
_PRECISION_SECONDS = 60


class KeyUses:
    def __init__(self, keys: Keys, keyring: Keyring) -> None:
        self._keys, self._keyring = keys, keyring
        self._written: dict[str, int] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._write(_PRECISION_SECONDS)

    async def close(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._write(1), _PATIENCE_SECONDS)

    async def listed(self) -> list[KeyInfo]:
        """While the catalog is down, the times are this replica's alone."""
        stored: dict[str, int] = {}
        with suppress(StorageError, TimeoutError):
            stored = await asyncio.wait_for(asyncio.to_thread(self._keys.uses), _PATIENCE_SECONDS)
        by_key: dict[object, list[tuple[Key, int]]] = defaultdict(list)
        for digest, key in self._keyring.secrets().items():
            used_at = max(stored.get(digest, 0), self._keyring.used_at.get(digest, 0))
            by_key[key.name, key.created_at, key.revoked_at].append((key, used_at))
        found = [info for secrets in by_key.values() for info in _described(secrets)]
        return sorted(found, key=lambda key: (key.name, key.revoked_at is None))

    async def _write(self, least_gain: int) -> None:
        due = {
            digest: used_at
            for digest, used_at in self._keyring.used_at.items()
            if used_at >= self._written.get(digest, 0) + least_gain
        }
        with suppress(StorageError):
            if due:
                await asyncio.to_thread(self._keys.note_uses, due)
            self._written |= due


def _described(secrets: list[tuple[Key, int]]) -> list[KeyInfo]:
    """`secrets` are those of one key, each with its last use."""
    facts: dict[str, Any] = {"last_used_at": max(used_at for _, used_at in secrets) or None}
    old = [(key, at) for key, at in secrets if key.rotated_at and not key.has_expired]
    if old and not old[0][0].revoked_at:
        facts["old_secret_expires_at"] = max(key.expires_at or 0 for key, _ in old)
        facts["old_secret_used_at"] = max(used_at for _, used_at in old) or None
    return [KeyInfo(**key.model_dump(), **facts) for key, _ in secrets if not key.rotated_at]
