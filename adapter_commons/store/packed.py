"""Keeps the form in which a CPU's worker holds a LoRA beside the LoRA's files.

Such a copy can be deleted at any time. It is made from verified files, and its name tells which
workers it suits and its own checksum. So a later load need not hash those files.
"""

import hashlib
import logging
import shutil
import time
import uuid
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from adapter_commons.store.disk import Stamp, stamp_of
from adapter_commons.store.files import Store

logger = logging.getLogger(__name__)

_PREFIX, _CHUNK_BYTES = "packed-", 2**18
# Copies must not take the room that adds and the catalog need.
_FREE_BYTES = 2**32
# Until then, another form's copy may belong to a server that shares the store.
_OTHER_FORM_SECONDS = 24 * 3600


@dataclass(frozen=True)
class PackedCopy:
    digest: str
    file: Path
    # Whether the worker is yet to write it.
    is_new: bool
    # Of what the worker will read, from before its check: the copy, or else the entry's files.
    stamp: Stamp


class PackedCopies:
    def __init__(self, store: Store, form: str) -> None:
        """Workers with the same `form` pack a LoRA into the same bytes."""
        self._store, self._form = store, form
        self._has_warned = False

    def find(self, digest: str) -> PackedCopy | None:
        """An intact copy, or a new one if it has room. For that, verify the files after this."""
        stem, entry = self._stem(digest), self._store.path(digest)
        with suppress(OSError):
            for file in entry.glob(f"{stem}*"):
                stamp = stamp_of(file)
                if file.name == stem + _checksum(file):
                    return PackedCopy(digest, file, False, stamp)
            if shutil.disk_usage(entry).free > _FREE_BYTES:
                unfinished = entry / f"{_PREFIX}{uuid.uuid4().hex}"
                return PackedCopy(digest, unfinished, True, self._store.stamp(digest))
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "The store's disk has under %d GiB free, so LoRAs get no packed copy and load "
                    "more slowly; make room, or give --no-keep-packed-loras",
                    _FREE_BYTES // 2**30,
                )
        return None

    def keep(self, copy: PackedCopy) -> None:
        """Gives a new copy its name, unless the entry's files have changed since `find`."""
        stem, oldest = self._stem(copy.digest), time.time() - _OTHER_FORM_SECONDS
        with suppress(OSError):
            for other in copy.file.parent.glob(f"{_PREFIX}*"):
                if other.name.startswith(stem) or other.stat().st_mtime < oldest:
                    other.unlink()
            if copy.stamp == self._store.stamp(copy.digest):
                copy.file.replace(copy.file.with_name(stem + _checksum(copy.file)))
        with suppress(OSError):
            copy.file.unlink(missing_ok=True)
            self._store.recount(copy.digest)

    def _stem(self, digest: str) -> str:
        return f"{_PREFIX}{hashlib.sha256(f'{self._form} {digest}'.encode()).hexdigest()[:32]}-"


def packed_copies(entry: Path) -> dict[Path, bool]:
    """The entry's finished copies, and whether each is intact."""
    found = {}
    for file in entry.glob(f"{_PREFIX}*-*"):
        with suppress(FileNotFoundError):
            found[file] = file.name.endswith(f"-{_checksum(file)}")
    return found


def is_packed_copy(name: str) -> bool:
    return name.startswith(_PREFIX)


def _checksum(file: Path) -> str:
    checksum = 0
    with file.open("rb") as stream:
        for chunk in iter(partial(stream.read, _CHUNK_BYTES), b""):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"
