"""Makes a new store from a backup, or mends the files of one that exists."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from zipfile import ZipFile

from sqlalchemy import Connection

from adapter_commons.catalog import copies, snapshots, upgrades
from adapter_commons.catalog.database import Catalog
from adapter_commons.errors import ConflictError, RequestError, StartupError, StorageError
from adapter_commons.sources.peft_layout import CONFIG_FILE, hash_files
from adapter_commons.store.files import FILES
from adapter_commons.store.folder import StoreFolder
from adapter_commons.upkeep.backup_file import CATALOG, open_backup
from adapter_commons.upkeep.opening import open_anywhere
from adapter_commons.upkeep.reports import Mending, Restoration

Track = Callable[[list[str]], Iterable[str]]


def restore(
    path: str | os.PathLike[str], store: str | Path, catalog: str | None, track: Track = iter
) -> Restoration:
    """The catalog comes last and in one transaction, so a run that is cut short can be repeated."""
    with (
        open_backup(path) as (archive, info),
        open_anywhere(store, catalog, info.base_model) as folder,
    ):
        database = folder.catalog.database
        with upgrades.changing(database) as db:
            _check_is_new(db, folder)
            snapshots.begin_restore(db)
        with _catalog_of(archive, folder) as old:
            digests = sorted(snapshots.uses(old.database).keys() & _digests_in(archive))
            for digest in track(digests):
                _put_back(archive, digest, folder)
            with upgrades.changing(database, long=True) as db:
                _check_is_new(db, folder)
                copies.require(db, digests if catalog else ())
                next_version = snapshots.restore(old.database, db, info.created_at)
        keys = folder.catalog.keys.changes()[1].values()
        working = (key for key in keys if not (key.revoked_at or key.has_expired))
        return Restoration(
            **dict(info),
            keys=sorted(working, key=lambda key: key.name),
            next_version=next_version,
        )


def mend(
    path: str | os.PathLike[str], store: str | Path, catalog: str | None, track: Track = iter
) -> Mending:
    """It changes no name, and the store's servers may run meanwhile."""
    mended, unmended = set[str](), set[str]()
    with open_backup(path) as (archive, _), open_anywhere(store, catalog) as folder:
        uses, at_hand = snapshots.uses(folder.catalog.database), _digests_in(archive)
        for digest in track(sorted(uses)):
            with folder.originals(digest) as (_files, fault):
                is_needed = fault and folder.catalog.is_referenced(digest)
            if is_needed and digest in at_hand:
                _put_back(archive, digest, folder)
            (mended if digest in at_hand else unmended).update(uses[digest] if is_needed else ())
    return Mending(mended=sorted(mended - unmended), unmended=sorted(unmended))


def _check_is_new(db: Connection, folder: StoreFolder) -> None:
    if not snapshots.is_empty(db):
        raise ConflictError(
            "the store is not empty, and nothing was restored; give a new --store, and start the "
            "servers on that. To put back only missing and damaged files, add --mend"
        )
    if folder.has_other_servers():
        raise ConflictError("a server runs on that store; stop it, restore, and start it again")


@contextmanager
def _catalog_of(archive: ZipFile, folder: StoreFolder) -> Iterator[Catalog]:
    """A copy, at this release's revision."""
    with (
        folder.store.scratch() as scratch,
        closing(Catalog(Path(archive.extract(CATALOG, scratch)), 1)) as catalog,
    ):
        try:
            catalog.migrate(may_create=False, may_upgrade=True)
        except StartupError as error:
            raise RequestError(f"the backup cannot be restored, since {error}") from error
        yield catalog


def _digests_in(archive: ZipFile) -> set[str]:
    return {name.split("/")[1] for name in archive.namelist() if name.endswith(f"/{CONFIG_FILE}")}


def _put_back(archive: ZipFile, digest: str, folder: StoreFolder) -> None:
    with folder.store.scratch() as staged:
        for name in FILES:
            with (
                archive.open(f"adapters/{digest}/{name}") as old,
                (staged / name).open("wb") as new,
            ):
                shutil.copyfileobj(old, new)
        if hash_files(staged) != digest:
            raise StorageError(f"the backup's copy of {digest:.12} is damaged; use another backup")
        folder.put_back(digest, staged)
