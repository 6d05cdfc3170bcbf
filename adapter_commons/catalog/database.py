"""Reads and changes the catalog. A change is one transaction, on disk when it returns."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Row, func, select

from adapter_commons.adapter import Adapter, Kind
from adapter_commons.catalog import copies
from adapter_commons.catalog.connections import Database, Postgres, Sqlite
from adapter_commons.catalog.records import Entry, History, Origin, Version
from adapter_commons.catalog.schema import names, versions
from adapter_commons.errors import NotFoundError, RequestError, StartupError, quote
from adapter_commons.names import is_name


class Catalog:
    """Its methods block, and may be called from any thread or process."""

    def __init__(self, file: Path | Postgres, keep_versions: int) -> None:
        self._keep_versions = keep_versions
        self._database: Database = file if isinstance(file, Postgres) else Sqlite(file)
        self._has_bucket = isinstance(file, Postgres)

    def migrate(self, *, may_create: bool, may_upgrade: bool) -> None:
        """Bring the schema to this release's, in one transaction."""
        config = Config()
        config.set_main_option("script_location", "adapter_commons.catalog:migrations")
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        with self._database.transaction(long=True) as db:
            found = MigrationContext.configure(db).get_current_revision()
            if found is None and not may_create:
                raise StartupError(
                    "the store holds adapters but its catalog is missing or empty; restore it "
                    "from a backup, or give another --store"
                )
            if found not in (None, *known):
                raise StartupError("the store's catalog was written by a newer release; upgrade")
            if found not in (None, known[0]) and not may_upgrade:
                raise StartupError(
                    "the store's catalog needs an upgrade; first stop the servers that share it"
                )
            config.attributes["connection"] = db
            command.upgrade(config, "head")

    def close(self) -> None:
        self._database.engine.dispose()

    def changes(self, since: int = 0) -> tuple[int, dict[str, Entry | None]]:
        """The newest revision, and the names changed after `since`: None for a removed one."""
        with self._database.transaction(writes=False) as db:
            if (revision := _newest_revision(db)) <= since:
                return revision, {}
        with self._database.transaction(writes=False, long=True) as db:
            revision, changed = _newest_revision(db), _histories(db, since)
        return revision, {name: history.entry for name, history in changed.items()}

    def histories(self) -> dict[str, History]:
        with self._database.transaction(writes=False, long=True) as db:
            return _histories(db, 0)

    def is_referenced(self, digest: str) -> bool:
        with self._database.transaction(writes=False) as db:
            return copies.is_referenced(db, digest)

    def add(
        self,
        name: str,
        adapter: Adapter,
        origin: Origin,
        fingerprint: str | None = None,
        *,
        replace: bool = True,
    ) -> Entry:
        """Make `adapter` the name's current version. Adding the current content adds no version.

        A flag or a watched folder gives a `fingerprint`. If that is the one it gave last time,
        nothing changes, so that later changes through the API stand.
        """
        with self._database.transaction() as db:
            row, kept = _read(db, name)
            if row is None:
                db.execute(names.insert().values(name=name, last_version=0, owner="", revision=0))
            entry = _entry(row, kept)
            if entry and not replace:
                raise RequestError(f"{quote(name)} exists; set load_inplace to replace it")
            changes: dict[str, object] = {"fingerprint": fingerprint} if fingerprint else {}
            given_before = fingerprint and row and row.fingerprint == fingerprint
            if not entry or not (given_before or entry.current.adapter.digest == adapter.digest):
                number = (row.last_version if row else 0) + 1
                self._append(db, Version(name, number, adapter, origin, int(time.time())))
                changes |= {"current_version": number, "last_version": number}
            owner = Origin.API if entry and entry.owner is Origin.API else origin
            _change(db, name, owner=owner, **changes)
            return _existing(db, name)

    def rollback(self, name: str, number: int | None) -> Entry:
        with self._database.transaction() as db:
            target = _existing(db, name).rollback_target(number)
            _change(db, name, current_version=target.number, owner=Origin.API)
            return _existing(db, name)

    def remove(self, name: str, origin: Origin) -> None:
        """Remove all versions. A flag or a watched folder removes only a name that it owns."""
        with self._database.transaction() as db:
            entry = _existing(db, name) if origin is Origin.API else _entry(*_read(db, name))
            if entry and origin in (Origin.API, entry.owner):
                self._delete(db, entry.versions)
                _change(db, name, current_version=None, fingerprint=None)

    def adopt(self, name: str, history: History) -> None:
        """Take over a name that is new here from another catalog."""
        entry = history.entry
        with self._database.transaction() as db:
            if _read(db, name)[0]:
                raise RequestError(f"{quote(name)} was added here meanwhile; try again")
            db.execute(names.insert().values(name=name, last_version=0, owner="", revision=0))
            for version in entry.versions if entry else ():
                self._insert(db, version)
            current = (
                {"current_version": entry.current.number, "owner": entry.owner} if entry else {}
            )
            kept = {"last_version": history.last_version, "fingerprint": history.fingerprint}
            _change(db, name, **current, **kept)

    def _append(self, db: Connection, version: Version) -> None:
        self._insert(db, version)
        # The version being replaced counts as the next newest, so that a replace can be undone.
        row, kept = _read(db, version.name)
        first = (version.number, row and row.current_version)
        by_worth = sorted(kept, key=lambda number: (number in first, number), reverse=True)
        self._delete(db, (kept[number] for number in by_worth[self._keep_versions :]))

    def _insert(self, db: Connection, version: Version) -> None:
        if self._has_bucket:
            copies.require(db, (part.digest for part in version.adapter.stored))
        fields = asdict(version)
        db.execute(versions.insert().values(**fields.pop("adapter"), **fields))

    def _delete(self, db: Connection, dropped: Iterable[Version]) -> None:
        for version in dropped:
            db.execute(versions.delete().filter_by(name=version.name, number=version.number))
            if self._has_bucket:
                copies.release(db, [part.digest for part in version.adapter.stored])


def _newest_revision(db: Connection) -> int:
    return db.scalar(select(func.max(names.c.revision))) or 0


def _histories(db: Connection, since: int) -> dict[str, History]:
    is_new = names.c.revision > since
    kept: dict[str, dict[int, Version]] = defaultdict(dict)
    for row in db.execute(select(versions).join(names).where(is_new).order_by(versions.c.number)):
        kept[row.name][row.number] = _version(row)
    return {
        row.name: History(_entry(row, kept[row.name]), row.last_version, row.fingerprint)
        for row in db.execute(select(names).where(is_new))
    }


def _read(db: Connection, name: str) -> tuple[Row[Any] | None, dict[int, Version]]:
    if not is_name(name):  # A database may choke on it.
        return None, {}
    rows = db.execute(select(versions).where(versions.c.name == name).order_by(versions.c.number))
    kept = {row.number: _version(row) for row in rows}
    return db.execute(select(names).where(names.c.name == name)).first(), kept


def _existing(db: Connection, name: str) -> Entry:
    if entry := _entry(*_read(db, name)):
        return entry
    raise NotFoundError(f"no adapter is named {quote(name)}; GET /v1/adapters lists them")


def _change(db: Connection, name: str, **values: object) -> None:
    revision = _newest_revision(db) + 1
    db.execute(names.update().where(names.c.name == name).values(revision=revision, **values))


def _entry(row: Row[Any] | None, kept: dict[int, Version]) -> Entry | None:
    if row is None or row.current_version is None:
        return None
    return Entry(kept[row.current_version], tuple(kept.values()), Origin(row.owner))


def _version(row: Row[Any]) -> Version:
    return Version(row.name, row.number, _adapter(row._mapping), Origin(row.origin), row.created_at)


def _adapter(record: Mapping[Any, Any]) -> Adapter:
    return Adapter(
        digest=record["digest"],
        kind=Kind(record["kind"]),
        peft_type=record["peft_type"],
        size_bytes=record["size_bytes"],
        virtual_tokens=record["virtual_tokens"],
        rank=record["rank"],
        warnings=tuple(record["warnings"]),
        has_chat_template=record["has_chat_template"],
        made_from=record["made_from"],
        parts=tuple(map(_adapter, record["parts"])),
    )
