"""Opens a shared store: its catalog, its bucket, and this replica's cache."""

import fcntl
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from platformdirs import user_cache_path
from sqlalchemy import inspect

from adapter_commons.catalog import schema
from adapter_commons.catalog.connections import Postgres
from adapter_commons.catalog.copies import Copies
from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.snapshots import check_no_restore_is_pending
from adapter_commons.errors import OutageError, StartupError
from adapter_commons.shared.cache import CachedStore
from adapter_commons.shared.pairing import pair
from adapter_commons.shared.remote import Remote
from adapter_commons.sources.bucket import Bucket
from adapter_commons.store.disk import locked
from adapter_commons.store.files import Fault, Store, fault_of
from adapter_commons.store.folder import MARKER, StoreFolder, model_identity, read_marker

_RESTORE_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class SharedStore(StoreFolder):
    """`path` is this replica's cache."""

    remote: Remote

    def has_other_servers(self) -> bool:
        return bool(self.catalog.roster.read())

    @contextmanager
    def originals(self, digest: str) -> Iterator[tuple[Path, Fault | None]]:
        with self.store.hold(digest), self.store.scratch() as files:
            self.remote.download(digest, files)
            yield files, fault_of(files, digest)

    def place(self, digest: str) -> str:
        return self.remote.place(digest)

    def put_back(self, digest: str, staged: Path) -> None:
        with self.store.hold(digest):
            self.remote.upload(digest, staged)
        self.remote.keep(digest, _RESTORE_SECONDS)

    def delete(self, digests: Iterable[str]) -> list[str]:
        unneeded = [digest for digest in digests if not self.catalog.is_referenced(digest)]
        self.remote.delete(unneeded)
        return super().delete(unneeded)

    def strays(self, needed: Collection[str]) -> set[str]:
        return self.remote.strays()

    def clear_idle_caches(self) -> None:
        """A replica that was down during a purge may come back to another of these folders."""
        if not self.catalog.purged(-1):
            return
        for other in self.path.parent.iterdir():
            with locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_idle:
                if is_idle and other.is_dir():
                    (cache := Store(other)).clear_scratch()
                    for digest in cache.digests():
                        cache.collect(digest, self.catalog.is_referenced)


@contextmanager
def open_shared_store(
    url: str,
    catalog_url: str,
    model: str,
    keep_versions: int,
    cache_dir: Path | None,
    max_cache_bytes: int,
    *,
    may_upgrade: bool = True,
    to_restore: bool = False,
) -> Iterator[SharedStore]:
    database, bucket = Postgres(catalog_url), Bucket(url)
    catalog, remote = Catalog(database, keep_versions), Remote(bucket, Copies(database))
    caches = (cache_dir or user_cache_path("adapter-server")).expanduser().resolve()
    with ExitStack() as stack:
        stack.callback(catalog.close)
        try:
            # A start that is refused must not have upgraded the catalog of other replicas.
            with database.transaction(long=True) as db:
                exists = inspect(db).has_table(schema.bucket.name)
            paired = pair(database, bucket, url, model_identity(model)) if exists else None
            catalog.migrate(may_create=True, may_upgrade=may_upgrade)
            store_id = paired or pair(database, bucket, url, model_identity(model))
            if not to_restore:
                check_no_restore_is_pending(database, url)
        except OutageError as error:
            cause = " ".join(str(error.__cause__).split())
            raise StartupError(
                f"the shared store cannot be opened ({cause}); check --catalog, --store, and the "
                "PG* and AWS_* variables"
            ) from error
        try:
            path = stack.enter_context(_free_folder(caches / store_id))
            store = CachedStore(path, remote, max_cache_bytes)
            store.clear_scratch()
        except OSError as error:
            raise StartupError(
                f"the cache {caches} cannot be opened ({error.strerror}); give another --cache-dir"
            ) from error

        def in_use() -> list[str]:
            store.trim()
            return store.held()

        stack.enter_context(remote.sweeping(in_use))
        yield SharedStore(path, store, catalog, False, model_identity(model), remote)


def base_model_in_bucket(url: str) -> str:
    try:
        return str(read_marker(Bucket(url).read(MARKER), url, None)["base_model"])
    except FileNotFoundError as error:
        raise StartupError(f"{url} is no store; give the --store of the replicas") from error


@contextmanager
def _free_folder(parent: Path) -> Iterator[Path]:
    """Each replica on a machine takes the first that no other has, and finds it warm."""
    for number in count():
        folder = parent / str(number)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as ours:
            if ours:
                yield folder
                return
