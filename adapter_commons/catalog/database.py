"""Reads and changes the catalog. A change is one transaction, on disk when it returns."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, func, select, true

from adapter_commons.catalog import copies, upgrades
from adapter_commons.catalog.connections import Database, Postgres, Sqlite
from adapter_commons.catalog.records import Entry, History, Origin, Version
from adapter_commons.catalog.rows import as_row, from_row
from adapter_commons.catalog.schema import names, versions
from adapter_commons.errors import NotFoundError, RequestError, quote
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.names import is_name


class Catalog:
    """Its methods block, and may be called from any thread or process."""

    def __init__(self, file: Path | Postgres, keep_versions: int) -> None:
        self._keep_versions = keep_versions
        self._database: Database = file if isinstance(file, Postgres) else Sqlite(file)
        self._has_bucket = isinstance(file, Postgres)

    def migrate(self, *, may_create: bool, may_upgrade: bool) -> None:
        """Bring the schema to this release's, in one transaction."""
        with self._database.transaction(long=True) as db:
            upgrades.upgrade(db, may_create=may_create, may_upgrade=may_upgrade)

    def close(self) -> None:
        self._database.engine.dispose()

    def changes(self, since: int = 0) -> tuple[int, dict[str, Entry | None]]:
        """The newest revision, and the names changed after `since`: None for a removed one."""
        with self._database.transaction(writes=False) as db:
            if (revision := _newest_revision(db)) <= since:
                return revision, {}
        with self._database.transaction(writes=False, long=True) as db:
            revision, changed = _newest_revision(db), _histories(db, names.c.revision > since)
        return revision, {name: history.entry for name, history in changed.items()}

    def histories(self) -> dict[str, History]:
        with self._database.transaction(writes=False, long=True) as db:
            return _histories(db, true())

    def hidden(self) -> dict[str, Entry]:
        with self._database.transaction(writes=False, long=True) as db:
            found = _histories(db, names.c.hidden_version.is_not(None))
        return {name: history.hidden for name, history in found.items() if history.hidden}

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
        nothing changes, so that later changes through the API stand. A hidden name comes back with
        its versions.
        """
        with self._changing() as db:
            history = _read(db, name)
            if history is None:
                history = History(None, 0, None)
                db.execute(names.insert().values(name=name, last_version=0, owner="", revision=0))
            if history.entry and not replace:
                raise RequestError(f"{quote(name)} exists; set load_inplace to replace it")
            entry = history.kept
            current = entry.current.number if entry else 0
            changes: dict[str, object] = {"fingerprint": fingerprint} if fingerprint else {}
            given_before = fingerprint and history.fingerprint == fingerprint
            if not entry or not (given_before or entry.current.adapter.digest == adapter.digest):
                number = changes["last_version"] = history.last_version + 1
                self._insert(db, Version(name, number, adapter, origin, int(time.time()), current))
                self._thin_out(db, name, entry)
                current = number
            owner = Origin.API if entry and entry.owner is Origin.API else origin
            _change(db, name, current_version=current, owner=owner, **changes)
            return _existing(db, name)

    def rollback(self, name: str, number: int | None) -> Entry:
        with self._changing() as db:
            entry = _existing(db, name)
            target = entry.rollback_target(number)
            if target.number > entry.current.number:
                rolled_forward = versions.update().filter_by(name=name, number=target.number)
                db.execute(rolled_forward.values(replaced=entry.current.number))
            _change(db, name, current_version=target.number, owner=Origin.API)
            return _existing(db, name)

    def remove(self, name: str, origin: Origin) -> None:
        """Remove all versions, hidden or not. Only the API removes a name that it does not own."""
        with self._changing() as db:
            history = _read(db, name)
            entry = history.kept if history else None
            if origin is Origin.API and not entry:
                raise _unknown(name)
            if entry and origin in (Origin.API, entry.owner):
                self._delete(db, entry.versions)
                _change(db, name, current_version=None, fingerprint=None)

    def hide(self, name: str, owner: Origin) -> bool:
        """Stop serving a name, if `owner` owns it. Its versions and their files stay."""
        with self._changing() as db:
            history = _read(db, name)
            if not history or not history.entry or history.entry.owner is not owner:
                return False
            _change(db, name, current_version=None, hidden_version=history.entry.current.number)
            return True

    def adopt(self, name: str, history: History) -> None:
        """Take over a name that is new here from another catalog."""
        with self._changing() as db:
            if _read(db, name):
                raise RequestError(f"{quote(name)} was added here meanwhile; try again")
            db.execute(names.insert().values(name=name, last_version=0, owner="", revision=0))
            values = {"last_version": history.last_version, "fingerprint": history.fingerprint}
            if entry := history.kept:
                for version in entry.versions:
                    self._insert(db, version)
                column = "current_version" if history.entry else "hidden_version"
                values |= {column: entry.current.number, "owner": entry.owner}
            _change(db, name, **values)

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        with self._database.transaction() as db:
            upgrades.check_not_newer(db)
            yield db

    def _thin_out(self, db: Connection, name: str, before: Entry | None) -> None:
        """Makes room for one new version. The one that it replaces is the last to go."""
        if before is None:
            return
        by_worth = sorted(before.versions, key=lambda v: (v == before.current, v.number))[::-1]
        # The newest first, so that each link is passed on before its own target goes.
        dropped = sorted(by_worth[self._keep_versions - 1 :], key=lambda v: -v.number)
        for version in dropped:
            successors = versions.update().filter_by(name=name, replaced=version.number)
            db.execute(successors.values(replaced=version.replaced))
        self._delete(db, dropped)

    def _insert(self, db: Connection, version: Version) -> None:
        if self._has_bucket:
            copies.require(db, (part.digest for part in version.adapter.stored))
        fields = {name: value for name, value in asdict(version).items() if name != "adapter"}
        db.execute(versions.insert().values(**as_row(version.adapter), **fields))

    def _delete(self, db: Connection, dropped: Iterable[Version]) -> None:
        for version in dropped:
            db.execute(versions.delete().filter_by(name=version.name, number=version.number))
            if self._has_bucket:
                copies.release(db, [part.digest for part in version.adapter.stored])


def _newest_revision(db: Connection) -> int:
    return db.scalar(select(func.max(names.c.revision))) or 0


def _histories(db: Connection, chosen: ColumnElement[bool]) -> dict[str, History]:
    kept: dict[str, dict[int, Version]] = defaultdict(dict)
    for row in db.execute(select(versions).join(names).where(chosen).order_by(versions.c.number)):
        kept[row.name][row.number] = _version(row)
    return {
        row.name: _history(row, kept[row.name]) for row in db.execute(select(names).where(chosen))
    }


def _read(db: Connection, name: str) -> History | None:
    # A database may choke on what is no name.
    return _histories(db, names.c.name == name).get(name) if is_name(name) else None


def _existing(db: Connection, name: str) -> Entry:
    if (history := _read(db, name)) and history.entry:
        return history.entry
    raise _unknown(name)


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"no adapter is named {quote(name)}; GET /v1/adapters lists them")


def _change(db: Connection, name: str, **values: object) -> None:
    values = {"hidden_version": None, "revision": _newest_revision(db) + 1, **values}
    db.execute(names.update().where(names.c.name == name).values(values))


def _history(row: Row[Any], kept: dict[int, Version]) -> History:
    current = kept.get(row.current_version or row.hidden_version)
    entry = Entry(current, tuple(kept.values()), Origin(row.owner)) if current else None
    if row.current_version is None:
        return History(None, row.last_version, row.fingerprint, hidden=entry)
    return History(entry, row.last_version, row.fingerprint)


def _version(row: Row[Any]) -> Version:
    adapter, origin = from_row(row._mapping), Origin(row.origin)
    return Version(row.name, row.number, adapter, origin, row.created_at, row.replaced)
