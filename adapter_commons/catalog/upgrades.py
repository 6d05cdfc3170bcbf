"""Brings a catalog to this release's schema, and keeps this release from changing a newer one.

PostgreSQL is upgraded while older replicas run. So a revision may only add tables, and columns that
can stay empty, and what an older replica reads from the old columns must still be true.
"""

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


def upgrade(db: Connection, *, may_create: bool, may_upgrade: bool) -> None:
    found = MigrationContext.configure(db).get_current_revision()
    if found is None and not may_create:
        raise StartupError(
            "the store holds adapters but its catalog is missing or empty; restore it from a "
            "backup, or give another --store"
        )
    if found not in (None, *_revisions()):
        raise StartupError("the store's catalog was written by a newer release; upgrade")
    if found not in (None, _revisions()[0]) and not may_upgrade:
        raise StartupError(
            "the store's catalog needs an upgrade; first stop the servers that share it"
        )
    config = _config()
    config.attributes["connection"] = db
    command.upgrade(config, "head")


@contextmanager
def changing(database: Database) -> Iterator[Connection]:
    with database.transaction() as db:
        _check_is_known(db)
        yield db


def change(
    database: Database, work: Callable[[Connection], ResultT], *, is_urgent: bool
) -> ResultT:
    """As `changing`. An urgent change is made even if the disk is full."""

    def checked(db: Connection) -> ResultT:
        _check_is_known(db)
        return work(db)

    if is_urgent:
        return database.urgently(checked)
    with changing(database) as db:
        return work(db)


def _check_is_known(db: Connection) -> None:
    """A change by this release could break rules that only a newer one knows."""
    if db.scalar(text("SELECT version_num FROM alembic_version")) not in _revisions():
        raise OutageError(
            "a newer release has upgraded the catalog, and nothing was changed; send changes to a "
            "replica of that release"
        )


@cache
def _revisions() -> tuple[str, ...]:
    """The newest first."""
    scripts = ScriptDirectory.from_config(_config()).walk_revisions()
    return tuple(script.revision for script in scripts)


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", "adapter_commons.catalog:migrations")
    return config
