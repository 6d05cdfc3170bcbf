"""Turns the rows of `names` and `versions` into histories, and back."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import ColumnElement, Connection, func, select

from adapter_commons.catalog import copies, figures
from adapter_commons.catalog.comparisons import Comparison
from adapter_commons.catalog.plans import Rollout
from adapter_commons.catalog.records import (
    NO_LABELS,
    NO_RELEASE,
    STAGED,
    Entry,
    History,
    Origin,
    Release,
    Version,
)
from adapter_commons.catalog.rows import as_row, from_row
from adapter_commons.catalog.schema import forgotten, names, purges, versions
from adapter_commons.identity.names import is_name

_OWN_COLUMNS = [field.name for field in fields(Version) if field.name != "adapter"]
# The served names that a flag or a watched folder has given, even if the API has changed them.
DECLARED = select(names.c.name).where(
    names.c.fingerprint.is_not(None), names.c.current_version.is_not(None)
)


def newest_revision(db: Connection) -> int:
    """Rows of `names` may be deleted, and then one of the other two tables has their revision."""
    newest = (select(func.max(t.c.revision)).scalar_subquery() for t in (names, forgotten, purges))
    return max(each or 0 for each in db.execute(select(*newest)).one())


def read_all(db: Connection, chosen: ColumnElement[bool]) -> dict[str, History]:
    kept: dict[str, dict[int, Version]] = defaultdict(dict)
    for row in db.execute(select(versions).join(names).where(chosen).order_by(versions.c.number)):
        kept[row.name][row.number] = as_version(row._mapping)
    rows = db.execute(select(names).where(chosen))
    return {row.name: as_history(row._mapping, kept[row.name]) for row in rows}


def read(db: Connection, name: str) -> History | None:
    # A database may choke on what is no name.
    return read_all(db, names.c.name == name).get(name) if is_name(name) else None


def write(
    db: Connection, name: str, before: History | None, after: History, *, has_bucket: bool
) -> None:
    entry = after.kept
    release = entry.release if entry else NO_RELEASE
    values = {
        "current_version": _current(after.entry),
        "hidden_version": (_current(after.hidden) or STAGED) if after.hidden else None,
        "last_version": after.last_version,
        "owner": entry.owner if entry else Origin.API,
        "fingerprint": after.fingerprint,
        "revision": newest_revision(db) + 1,
        "release": None if release == NO_RELEASE else to_jsonable_python(release),
        "edition": after.edition,
        "removed_by": None,
    }
    row = names.update().filter_by(name=name) if before else names.insert().values(name=name)
    db.execute(row.values(values))
    old, new = _by_number(before), _by_number(after)
    for number in sorted(old.keys() | new.keys()):
        _write_version(db, old.get(number), new.get(number), has_bucket=has_bucket)


def _write_version(
    db: Connection, old: Version | None, new: Version | None, *, has_bucket: bool
) -> None:
    if old == new or not (version := new or old):
        return
    own = {name: getattr(version, name) for name in _OWN_COLUMNS}
    own["comparison"] = to_jsonable_python(version.comparison)
    where = {"name": version.name, "number": version.number}
    digests = [part.digest for part in version.adapter.stored]
    if old and new:
        db.execute(versions.update().filter_by(**where).values(own))
    elif new:
        if has_bucket:
            copies.require(db, digests)
        db.execute(versions.insert().values(**as_row(new.adapter), **own))
    else:
        db.execute(versions.delete().filter_by(**where))
        figures.forget(db, version.name, version.number)
        if has_bucket:
            copies.release(db, digests)


def _current(entry: Entry | None) -> int | None:
    return entry.current.number if entry and entry.current else None


def _by_number(history: History | None) -> dict[int, Version]:
    return {v.number: v for v in history.kept.versions} if history and history.kept else {}


def as_history(row: Mapping[Any, Any], kept: dict[int, Version]) -> History:
    """`row` is a row of `names`, and `kept` has that name's versions by number."""
    entry, edition, counts = None, row["edition"] or 0, (row["last_version"], row["fingerprint"])
    if kept:
        current = kept.get(row["current_version"] or row["hidden_version"])
        release = _release(row["release"])
        entry = Entry(current, tuple(kept.values()), Origin(row["owner"]), release, edition)
    if row["current_version"] is None and row["hidden_version"]:
        return History(None, *counts, entry, edition)
    return History(entry, *counts, None, edition)


def _release(stored: dict[str, Any] | None) -> Release:
    if not stored:
        return NO_RELEASE
    traffic = {int(number): share for number, share in stored["traffic"].items()}
    rollout = stored["rollout"] and Rollout(**stored["rollout"])
    facts = (stored["keep_loaded"], stored["is_rolled_back"], stored["split"])
    return Release(stored["aliases"], traffic, *facts, rollout, stored["shared"])


def as_version(row: Mapping[Any, Any]) -> Version:
    adapter, origin = from_row(row), Origin(row["origin"])
    extras = (row["replaced"], row["labels"] or NO_LABELS, row["source"], row["added_by"])
    compared = row["comparison"] and Comparison(**row["comparison"])
    later = (compared, row["mark"], bool(row["is_sealed"]))
    return Version(row["name"], row["number"], adapter, origin, row["created_at"], *extras, *later)
