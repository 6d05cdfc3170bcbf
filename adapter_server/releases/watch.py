"""Keeps the adapters in step with a folder: each subfolder is served under its path there."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from adapter_commons.catalog.records import Origin
from adapter_commons.errors import AdapterError, RefusalError, StorageError, quote, with_cause
from adapter_commons.sources.companions import adapter_files
from adapter_commons.sources.peft_layout import ADAPTER_FILES
from adapter_commons.sources.trees import names_in
from adapter_server.releases.changes import Changes

logger = logging.getLogger(__name__)

SCAN_SECONDS = 1.0
# How long a subfolder must stay as it is before it is read, or stay away before it is hidden.
QUIET_SECONDS = 2.0
# New weights beside the old config may be half of an update, and would pass every check.
PARTLY_CHANGED_SECONDS = 10.0
_RETRY_SECONDS = 30.0

# The path, inode, size and change times of each adapter file. None for a subfolder that is gone.
Signature = frozenset[tuple[str, int, int, int, int]] | None


@dataclass
class _Change:
    signature: Signature
    due: float


class Watcher:
    def __init__(
        self,
        folder: Path,
        changes: Changes,
        errors: dict[str, str],
        flag_names: Collection[str],
        served: Collection[str] = (),
    ) -> None:
        """It keeps in `errors` why a subfolder is not served as it stands.

        `served` are the names that the folder has given in earlier runs.
        """
        self._served = set(served)
        self._folder, self._changes = folder, changes
        self._errors, self._flag_names = errors, flag_names
        self._pending: dict[str, _Change] = {}
        # What each subfolder was like when it was last read.
        self._handled: dict[str, Signature] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SCAN_SECONDS)
            try:
                await self.scan(time.monotonic())
            except Exception:  # A folder that cannot be listed is no reason to hide adapters.
                logger.exception("The watched folder could not be scanned")
                await asyncio.sleep(_RETRY_SECONDS)

    async def scan(self, now: float) -> None:
        found = await asyncio.to_thread(self._signatures)
        for name in sorted(found.keys() | self._handled.keys() | self._pending.keys()):
            signature, handled = found.get(name), self._handled.get(name)
            change = self._pending.get(name)
            if signature == handled:
                if self._pending.pop(name, None) and handled is None:
                    self._errors.pop(_listed(name), None)
            elif change is None or change.signature != signature:
                partly = signature and handled and signature & handled
                served = name not in self._errors
                wait = PARTLY_CHANGED_SECONDS if partly and served else QUIET_SECONDS
                self._pending[name] = _Change(signature, now + wait)
            elif now >= change.due:
                try:
                    await self._handle(name, signature)
                except Exception as error:  # One folder's trouble must not keep the rest waiting.
                    self._note_failure(name, error)
                    change.due = now + _RETRY_SECONDS

    def _note_failure(self, name: str, error: Exception) -> None:
        is_known = isinstance(error, RefusalError)
        message = str(error) if is_known else "it could not be read; see the server's log"
        if self._errors.get(_listed(name)) != message:
            line = "The watched subfolder %s failed, and will be tried again: %s"
            logger.error(line, quote(name), with_cause(error), exc_info=not is_known)
        self._errors[_listed(name)] = message

    async def _handle(self, name: str, signature: Signature) -> None:
        errors, listed = self._errors, _listed(name)
        if signature is None:
            await self._changes.hide(name, Origin.WATCH)
            errors.pop(listed, None)
            self._handled.pop(name, None)
            self._served.discard(name)
            return

        def check_unchanged() -> None:
            if _signature(self._folder / name) != signature:
                raise AdapterError("it changed while it was read; it will be read again")

        try:
            if name in self._flag_names:
                raise AdapterError("a flag gives an adapter of this name; rename one of them")
            source = self._folder / name
            await self._changes.add(name, source, Origin.WATCH, before_commit=check_unchanged)
            self._served.add(name)
            # Only now, so that the name is never missing from the listing.
            errors.pop(listed, None)
        except StorageError:
            raise
        except RefusalError as error:
            errors[listed] = str(error)
            logger.warning("In the watched folder, %s", error)
        self._handled[name] = signature

    def _signatures(self) -> dict[str, Signature]:
        names = names_in(self._folder, self._served)
        return {name: _signature(self._folder / name) for name in names}


def _listed(name: str) -> str:
    """A folder's name may hold bytes that JSON cannot."""
    return name.encode(errors="replace").decode()


def _signature(folder: Path) -> Signature:
    files = set()
    for file in _files_in(folder):
        # Reading the adapter will name the cause.
        with suppress(OSError):
            stat = file.stat()
            files.add((str(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return frozenset(files)


def _files_in(folder: Path) -> list[Path]:
    """Those of its adapter or, while it has no single one, all that may come to matter."""
    with suppress(AdapterError, OSError):
        return list(adapter_files(folder).values())
    files: list[Path] = []
    for name in ADAPTER_FILES:
        with suppress(OSError):
            files += (*folder.glob(name), *folder.glob(f"*/{name}"))
    return files
