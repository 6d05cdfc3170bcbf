"""Keeps the form in which a CPU's worker holds a LoRA beside the LoRA's files.

Such a copy can be deleted at any time. Its name tells which workers it suits, which state of the
entry's files it was made from, and its own checksum. So a load needs none of those files.
"""

import hashlib
import uuid
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from adapter_commons.store.files import Store

_PREFIX, _CHUNK_BYTES = "packed-", 2**18


@dataclass(frozen=True)
class PackedCopy:
    digest: str
    # The worker reads it if it exists, and otherwise may write it.
    file: Path
    # For a new one, the start of its final name.
    stem: str | None = None


class PackedCopies:
    def __init__(self, store: Store, form: str) -> None:
        """Workers with the same `form` pack a LoRA into the same bytes."""
        self._store, self._form = store, form

    def find(self, digest: str) -> PackedCopy:
        """An intact copy, or else a new one. For that, verify the files after this call."""
        stem, entry = self._stem(digest), self._store.path(digest)
        with suppress(OSError):
            for file in entry.glob(f"{stem}*"):
                if file.name == stem + _checksum(file):
                    return PackedCopy(digest, file)
        return PackedCopy(digest, entry / f"{_PREFIX}{uuid.uuid4().hex}", stem)

    def keep(self, copy: PackedCopy) -> None:
        """A new copy replaces all others, unless the files have changed since `find`."""
        with suppress(OSError):
            kept = None
            if copy.stem == self._stem(copy.digest):
                kept = copy.file.replace(copy.file.with_name(copy.stem + _checksum(copy.file)))
            for other in set(copy.file.parent.glob(f"{_PREFIX}*")) - {kept}:
                other.unlink()
            self._store.recount(copy.digest)

    def _stem(self, digest: str) -> str:
        made_from = f"{self._form} {digest} {self._store.stamp(digest)}"
        return f"{_PREFIX}{hashlib.sha256(made_from.encode()).hexdigest()[:32]}-"


def _checksum(file: Path) -> str:
    checksum = 0
    with file.open("rb") as stream:
        for chunk in iter(partial(stream.read, _CHUNK_BYTES), b""):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"
