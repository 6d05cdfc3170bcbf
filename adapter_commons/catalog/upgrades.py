"""Brings a catalog to this release's schema, and keeps this release out of a newer one.

PostgreSQL is upgraded while replicas of the last release run. A replica that finds a newer catalog
serves what it knew and takes no change: it neither reads nor writes names, versions and events.
So a revision may rewrite those freely. Such a replica still reads `keys`, `admin_keys`,
`quotas`, `purges` and `names.name`, and uses `usage`, `replicas` and `copies`, so a revision may
only add to those.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, text

from adapter_commons.catalog.connections import Database, ResultT
from adapter_commons.errors import OutageError, StartupError

# Alembic keeps the running migration in a global, and each backup migrates a catalog of its own.
_ALEMBIC = threading.Lock()


class NewerCatalogError(OutageError):
    def __init__(self) -> None:
        super().__init__(
            "a newer release has upgraded the catalog, so this replica serves only what it knew, "
            "and nothing was changed; ask a replica of that release, and replace this one"
        )


def upgrade(db: Connection, *, may_create: bool, may_upgrade: bool) -> None:
    found = MigrationContext.configure(db).get_current_revision()
    if found is None and not may_create:
        raise StartupError(
            "the store holds adapters but its catalog is missing or empty; restore a backup "
            "into a new folder, and give that as --store"
        )
    if found not in (None, *_revisions()):
        raise StartupError("the store's catalog was written by a newer release; upgrade")
    if found not in (None, _revisions()[0]) and not may_upgrade:
        raise StartupError(
            "the store's catalog needs an upgrade; stop the servers that share it, and start one "
            "of this release"
        )
    config = _config()
    config.attributes["connection"] = db
    with _ALEMBIC:
        command.upgrade(config, "head")


@contextmanager
def reading(database: Database, *, long: bool = False) -> Iterator[Connection]:
    with database.transaction(writes=False, long=long) as db:
        _check_is_known(db)
        yield db


@contextmanager
def changing(database: Database, *, long: bool = False) -> Iterator[Connection]:
    with database.transaction(long=long) as db:
        _check_is_known(db)
        yield db


def change(
    database: Database,
    work: Callable[[Connection], ResultT],
    *,
    is_urgent: bool,
    long: bool = False,
) -> ResultT:
    """As `changing`. An urgent change is made even if the disk is full."""

    def checked(db: Connection) -> ResultT:
        _check_is_known(db)
        return work(db)

    if is_urgent:
        return database.urgently(checked, long=long)
    with changing(database, long=long) as db:
        return work(db)


def is_known(db: Connection) -> bool:
    return db.scalar(text("SELECT version_num FROM alembic_version")) in _revisions()


def _check_is_known(db: Connection) -> None:
    if not is_known(db):
        raise NewerCatalogError


@cache
def _revisions() -> tuple[str, ...]:
    """The newest first."""
    scripts = ScriptDirectory.from_config(_config()).walk_revisions()
    return tuple(script.revision for script in scripts)


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", "adapter_commons.catalog:migrations")
    return config
