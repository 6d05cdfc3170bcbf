"""The catalog in SQLite. Each change is one transaction, on disk when its method returns."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Row, String, cast, create_engine, func, select
from sqlalchemy.exc import DBAPIError

from adapter_commons.adapter import Adapter, Kind
from adapter_commons.catalog.records import Entry, Origin, Version
from adapter_commons.catalog.schema import names, versions
from adapter_commons.errors import (
    NotFoundError,
    RequestError,
    StartupError,
    StorageError,
    quote,
)


class Catalog:
    """Its methods block, and may be called from any thread or process."""

    def __init__(self, file: Path, keep_versions: int) -> None:
        self._keep_versions = keep_versions
        url = URL.create("sqlite", database=str(file))
        self._database = create_engine(url, connect_args={"timeout": 30, "isolation_level": None})

    def migrate(self, *, may_create: bool, may_upgrade: bool) -> None:
        """Bring the schema to this release's, in one transaction."""
        config = Config()
        config.set_main_option("script_location", "adapter_commons.catalog:migrations")
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        with self._transaction() as db:
            found = MigrationContext.configure(db).get_current_revision()
            if found is None and not may_create:
                raise StartupError(
                    "the store holds adapters but its catalog is missing or empty; restore it "
                    "from a backup, or give another --store"
                )
            if found not in (None, *known):
                raise StartupError("the store's catalog was written by a newer release; upgrade")
            if found != known[0] and not may_upgrade:
                raise StartupError(
                    "the store's catalog needs an upgrade; first stop the servers that share it"
                )
            config.attributes["connection"] = db
            command.upgrade(config, "head")

    def close(self) -> None:
        self._database.dispose()

    def changes(self, since: int = 0) -> tuple[int, dict[str, Entry | None]]:
        """The newest revision, and the names changed after `since`: None for a removed one."""
        is_new = names.c.revision > since
        with self._transaction(writes=False) as db:
            rows = db.execute(select(names).where(is_new)).all()
            kept: dict[str, dict[int, Version]] = defaultdict(dict)
            for row in db.execute(
                select(versions).join(names).where(is_new).order_by(versions.c.number)
            ):
                kept[row.name][row.number] = _version(row)
        revision = max((row.revision for row in rows), default=since)
        return revision, {row.name: _entry(row, kept[row.name]) for row in rows}

    def is_referenced(self, digest: str) -> bool:
        has_parts = versions.c.kind.in_([Kind.PAIR, Kind.EMBEDDING])
        as_a_part = has_parts & cast(versions.c.parts, String).contains(digest)
        with self._transaction(writes=False) as db:
            return any(
                db.scalar(select(func.count()).select_from(versions).where(found))
                for found in (versions.c.digest == digest, as_a_part)
            )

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
        with self._transaction() as db:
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
        with self._transaction() as db:
            target = _existing(db, name).rollback_target(number)
            _change(db, name, current_version=target.number, owner=Origin.API)
            return _existing(db, name)

    def remove(self, name: str, origin: Origin) -> None:
        """Remove all versions. A flag or a watched folder removes only a name that it owns."""
        with self._transaction() as db:
            entry = _existing(db, name) if origin is Origin.API else _entry(*_read(db, name))
            if entry and origin in (Origin.API, entry.owner):
                db.execute(versions.delete().where(versions.c.name == name))
                _change(db, name, current_version=None, fingerprint=None)

    def _append(self, db: Connection, version: Version) -> None:
        fields = asdict(version)
        db.execute(versions.insert().values(**fields.pop("adapter"), **fields))
        # The version being replaced counts as the next newest, so that a replace can be undone.
        row, kept = _read(db, version.name)
        first = (version.number, row and row.current_version)
        by_worth = sorted(kept, key=lambda number: (number in first, number), reverse=True)
        surplus = versions.c.number.in_(by_worth[self._keep_versions :])
        db.execute(versions.delete().where(versions.c.name == version.name, surplus))

    @contextmanager
    def _transaction(self, *, writes: bool = True) -> Iterator[Connection]:
        try:
            with self._database.begin() as db:
                # The default, FULL, does not make the commit itself safe from a power cut.
                db.exec_driver_sql("PRAGMA synchronous = EXTRA")
                # Taking the write lock first gives racing writers one order.
                db.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield db
        except DBAPIError as error:
            raise StorageError(
                f"the catalog cannot be used ({error.orig}), and nothing was changed; check the "
                "store's disk and try again"
            ) from error


def _read(db: Connection, name: str) -> tuple[Row[Any] | None, dict[int, Version]]:
    rows = db.execute(select(versions).where(versions.c.name == name).order_by(versions.c.number))
    kept = {row.number: _version(row) for row in rows}
    return db.execute(select(names).where(names.c.name == name)).first(), kept


def _existing(db: Connection, name: str) -> Entry:
    if entry := _entry(*_read(db, name)):
        return entry
    raise NotFoundError(f"no adapter is named {quote(name)}; GET /v1/adapters lists them")


def _change(db: Connection, name: str, **values: object) -> None:
    revision = (db.scalar(select(func.max(names.c.revision))) or 0) + 1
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
