"""Writes a backup of a store that is in use. It holds up no change, and no collection.

It copies the files first, and the catalog last. Few files can then be new to that moment of the
catalog, and it holds those until it has copied them too.
"""

import hashlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import IO, TypeVar, cast
from zipfile import ZipFile

from adapter_commons.catalog import snapshots
from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.snapshots import Uses
from adapter_commons.errors import RefusalError, StorageError, UnavailableError, with_cause
from adapter_commons.store.files import FILES
from adapter_commons.store.folder import StoreFolder
from adapter_commons.upkeep.backup_file import CATALOG, CHUNK_BYTES, MANIFEST, SEAL_BYTES, Manifest
from adapter_commons.upkeep.reports import BackupInfo

ResultT = TypeVar("ResultT")
# Each hold takes a file descriptor.
_MOST_HELD = 256
_ATTEMPTS = 20
# A load balancer cuts a reply that is silent for long.
_SILENCE_SECONDS = 5.0


def backup_chunks(
    folder: StoreFolder, on_success: Callable[[], None] = lambda: None
) -> Generator[bytes, None, None]:
    """A failure ends up in the manifest, since the reply has begun by then."""
    pipe = _Pipe()
    with ZipFile(cast(IO[bytes], pipe), "w") as archive:
        archive.comment = bytes(SEAL_BYTES)
        try:
            manifest = Manifest(info=(yield from _Writer(folder, archive, pipe).write()))
        except RefusalError as error:
            manifest = Manifest(error=with_cause(error))
        archive.writestr(MANIFEST, manifest.model_dump_json(indent=2))
    yield pipe.take_sealed()
    if manifest.info and not manifest.info.lacking:
        on_success()


class _Pipe:
    """Keeps what the zip writes until it is taken."""

    def __init__(self) -> None:
        self._written, self._hash = bytearray(), hashlib.sha256()

    def write(self, content: bytes) -> int:
        self._written += content
        return len(content)

    def flush(self) -> None:
        pass

    def take(self) -> bytes:
        taken, self._written = bytes(self._written), bytearray()
        self._hash.update(taken)
        return taken

    def take_sealed(self) -> bytes:
        del self._written[-SEAL_BYTES:]
        return self.take() + self._hash.hexdigest().encode()


class _Writer:
    def __init__(self, folder: StoreFolder, archive: ZipFile, pipe: _Pipe) -> None:
        self._folder, self._archive, self._pipe = folder, archive, pipe
        self._catalog = folder.catalog
        self._copied: set[str] = set()
        self._failed: set[str] = set()

    def write(self) -> Generator[bytes, None, BackupInfo]:
        for _ in range(_ATTEMPTS):
            earlier = yield from self._meanwhile(snapshots.uses, self._catalog.database)
            yield from self._copy(earlier.keys() - self._failed)
            with self._folder.store.scratch() as scratch, ExitStack() as holds:
                created_at = int(time.time())
                uses = yield from self._meanwhile(self._snapshot, scratch / CATALOG, holds)
                if uses is None:
                    continue
                yield from self._copy(uses)
                # What is missing now is either lost, or was removed just before it was held.
                lacking = uses.keys() - self._copied
                if all(map(self._catalog.is_referenced, lacking)):
                    yield from self._copy(lacking)
                    yield from self._add(CATALOG, scratch / CATALOG)
                    return self._described(uses, created_at)
        raise UnavailableError("adapters are added faster than they can be copied; try again later")

    def _meanwhile(
        self, work: Callable[..., ResultT], *arguments: object
    ) -> Generator[bytes, None, ResultT]:
        """Sends empty entries while `work` runs."""
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(work, *arguments)
            while not wait([future], _SILENCE_SECONDS).done:
                self._archive.writestr(f"waiting/{len(self._archive.filelist)}", b"")
                yield self._pipe.take()
        return future.result()

    def _snapshot(self, file: Path, holds: ExitStack) -> Uses | None:
        def hold_the_rest(uses: Uses) -> bool:
            if len(rest := uses.keys() - self._copied - self._failed) > _MOST_HELD:
                return False
            for digest in rest:
                holds.enter_context(self._folder.store.hold(digest))
            return True

        with closing(Catalog(file, 1)) as copy:
            copy.migrate(may_create=True, may_upgrade=True)
            return snapshots.take(self._catalog.database, copy.database, hold_the_rest)

    def _copy(self, digests: Iterable[str]) -> Iterator[bytes]:
        for digest in sorted(set(digests) - self._copied):
            with self._folder.originals(digest) as (files, fault):
                if fault:
                    self._failed.add(digest)
                    continue
                content = hashlib.sha256()
                for name in FILES:
                    yield from self._add(f"adapters/{digest}/{name}", files / name, content.update)
            if content.hexdigest() != digest:
                raise StorageError("a file changed while it was read; check the store's disk")
            self._copied.add(digest)

    def _add(
        self, name: str, file: Path, note: Callable[[bytes], None] = lambda _: None
    ) -> Iterator[bytes]:
        try:
            with (
                file.open("rb") as source,
                self._archive.open(name, "w", force_zip64=True) as entry,
            ):
                for chunk in iter(partial(source.read, CHUNK_BYTES), b""):
                    entry.write(chunk)
                    note(chunk)
                    yield self._pipe.take()
        except OSError as error:
            raise StorageError("a file could not be read; check the store's disk") from error

    def _described(self, uses: Uses, created_at: int) -> BackupInfo:
        versions = {version for users in uses.values() for version in users}
        lacking = {version for digest in uses.keys() - self._copied for version in uses[digest]}
        return BackupInfo(
            base_model=self._folder.base_model,
            created_at=created_at,
            adapters=len({version.partition("@")[0] for version in versions}),
            versions=len(versions),
            lacking=sorted(lacking),
        )
