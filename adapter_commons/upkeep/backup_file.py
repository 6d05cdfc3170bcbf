"""The file that holds a backup. Clients use this module too, so it needs nothing of Unix.

It is a zip with the catalog as an SQLite file, and the stored adapters as a local store has them.
The zip's comment, which is the file's last 64 bytes, is the SHA-256 of all bytes before it.
"""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from zipfile import ZipFile

from pydantic import BaseModel

from adapter_commons.errors import RequestError, StorageError, quote
from adapter_commons.upkeep.reports import Backup, BackupInfo

FORMAT = 1
MANIFEST, CATALOG = "backup.json", "catalog.sqlite"
SEAL_BYTES, CHUNK_BYTES = 64, 2**20
_DATED = "backup-%Y%m%d-%H%M%S.zip"


class Manifest(BaseModel):
    format: int = FORMAT
    # It has one of these two.
    info: BackupInfo | None = None
    error: str | None = None


class _Format(BaseModel):
    format: int


def save_backup(chunks: Iterable[bytes], path: str | os.PathLike[str]) -> Backup:
    """The file gets its name only once it is whole and on disk. Only its owner may read it."""
    target = Path(path).expanduser()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        target /= time.strftime(_DATED, time.gmtime())
    if target.exists():
        raise RequestError(f"{quote(str(target))} exists; give a new name, or a folder")
    partial = None
    try:
        target.parent.mkdir(exist_ok=True)
        with NamedTemporaryFile(dir=target.parent, suffix=".partial", delete=False) as file:
            partial = Path(file.name)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if not _is_whole(partial):
            raise StorageError("the backup was cut off or damaged on its way; take it again")
        with ZipFile(partial) as archive:
            info = _info(archive)
        partial.replace(target)
        return Backup(**dict(info), path=str(target), size_bytes=target.stat().st_size)
    except OSError as error:
        raise RequestError(
            f"{quote(str(target))} cannot be written ({error.strerror}); give another path"
        ) from error
    finally:
        if partial:
            partial.unlink(missing_ok=True)


@contextmanager
def open_backup(path: str | os.PathLike[str]) -> Iterator[tuple[ZipFile, BackupInfo]]:
    """It reads the whole file first. A folder stands for its newest dated backup."""
    file = Path(path).expanduser()
    if file.is_dir():
        if not (found := sorted(file.glob("backup-????????-??????.zip"))):
            raise RequestError(f"{quote(str(file))} is a folder without dated backups; give a file")
        file = found[-1]
    try:
        is_whole = _is_whole(file)
    except OSError as error:
        raise RequestError(
            f"{quote(str(file))} cannot be read ({error.strerror}); check the path"
        ) from error
    if not is_whole:
        raise RequestError(
            f"{quote(str(file))} is cut off or damaged, or is no backup, and nothing was restored; "
            "use another copy, as `adapter-server backup` wrote it"
        )
    with ZipFile(file) as archive:
        yield archive, _info(archive)


def _info(archive: ZipFile) -> BackupInfo:
    content = archive.read(MANIFEST)
    if _Format.model_validate_json(content).format != FORMAT:
        raise RequestError("the backup was written by a newer release; upgrade")
    manifest = Manifest.model_validate_json(content)
    if not manifest.info:
        raise StorageError(f"the backup has failed: {manifest.error}")
    return manifest.info


def _is_whole(file: Path) -> bool:
    content, left = hashlib.sha256(), file.stat().st_size - SEAL_BYTES
    with file.open("rb") as stream:
        while left > 0 and (chunk := stream.read(min(left, CHUNK_BYTES))):
            content.update(chunk)
            left -= len(chunk)
        return stream.read() == content.hexdigest().encode()
