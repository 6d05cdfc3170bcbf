"""Bounds the rows that a tenant's removed names leave behind.

Such a row keeps the name's version numbers from being used again, and tells replicas that the name
is gone. When a tenant's oldest rows go, one row of `forgotten` takes over both jobs for its prefix.
A restore leaves such a row for the empty prefix.
"""

from sqlalchemy import Connection, func, select

from adapter_commons.catalog import purges
from adapter_commons.catalog.prefixes import is_under
from adapter_commons.catalog.records import History
from adapter_commons.catalog.schema import forgotten, names
from adapter_commons.identity.names import is_name, prefixes_of

KEPT_REMOVALS = 10_000


def record(db: Connection, name: str, tenant: str) -> None:
    """The tenant has just removed the name."""
    db.execute(names.update().filter_by(name=name).values(removed_by=tenant))
    own = select(names.c.revision).filter_by(removed_by=tenant).order_by(names.c.revision.desc())
    if not (revision := db.scalar(own.offset(KEPT_REMOVALS).limit(1))):
        return
    too_old = (names.c.removed_by == tenant) & (names.c.revision <= revision)
    if last_version := db.scalar(select(func.max(names.c.last_version)).where(too_old)):
        db.execute(names.delete().where(too_old))
        raise_floor(db, tenant, last_version, revision)


def history_without_row(db: Connection, name: str) -> History:
    """The name may have been forgotten, so its numbers and its ETags start above any that it had.

    An edition is never higher than the revision that wrote it.
    """
    name = name if is_name(name) else ""
    is_its_own = forgotten.c.prefix.in_(["", *prefixes_of(name)])
    highest = select(func.max(forgotten.c.last_version), func.max(forgotten.c.revision))
    number, revision = db.execute(highest.where(is_its_own)).one()
    purged = purges.floor_of(db, name)
    number, revision = max(number or 0, purged.last_version), max(revision or 0, purged.revision)
    return History(None, number, None, edition=revision)


def take_floors(db: Connection, prefix: str) -> int:
    """Deletes the floors under the prefix, and returns the highest."""
    is_theirs = is_under(db, forgotten.c.prefix, prefix)
    highest = db.scalar(select(func.max(forgotten.c.last_version)).where(is_theirs))
    db.execute(forgotten.delete().where(is_theirs))
    return highest or 0


def newest_forgotten(db: Connection) -> int:
    """A replica that has not read up to this revision may have missed a removal."""
    return db.scalar(select(func.max(forgotten.c.revision))) or 0


def raise_floor(db: Connection, prefix: str, number: int, revision: int) -> None:
    """A prefix's floor is the highest version number among its forgotten names."""
    if old := db.execute(select(forgotten).filter_by(prefix=prefix)).first():
        number, revision = max(number, old.last_version), max(revision, old.revision)
        db.execute(forgotten.delete().filter_by(prefix=prefix))
    db.execute(forgotten.insert().values(prefix=prefix, last_version=number, revision=revision))
