"""How much may be stored under a prefix: by one key, and by all keys of a tenant."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from adapter_commons.catalog import events, keys, upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.prefixes import is_under
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.reports import Action
from adapter_commons.catalog.schema import quotas, versions
from adapter_commons.errors import ForbiddenError, quote
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.keys import Key
from adapter_commons.identity.names import prefixes_of
from adapter_commons.identity.quotas import Bounds, TenantQuota


class Holdings(NamedTuple):
    adapters: int
    size_bytes: int


class TenantQuotas:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self) -> dict[str, TenantQuota]:
        with self._database.transaction(writes=False) as db:
            return _read(db)

    def update(self, prefix: str, update: Bounds, actor: str) -> TenantQuota:
        """The bounds that `update` leaves out stay."""
        with upgrades.changing(self._database) as db:
            before = _read(db, [prefix]).get(prefix) or TenantQuota(prefix=prefix)
            after = before.model_copy(update=update.model_dump(exclude_unset=True))
            if after != before:
                _write(db, after)
                states = before.model_dump(), after.model_dump()
                events.record(db, Caller(actor), Action.SET_QUOTA, prefix, *states)
        return after

    def adopt(self, others: Collection[TenantQuota]) -> None:
        """From another catalog, for the tenants that have none here."""
        with upgrades.changing(self._database) as db:
            known = _read(db)
            for quota in others:
                if quota.prefix not in known:
                    _write(db, quota)


def erase(db: Connection, prefix: str) -> None:
    """The row of the empty prefix takes over the newest revision, and stands for no quota."""
    _write(db, TenantQuota(prefix=""))
    db.execute(quotas.delete().where(is_under(db, quotas.c.prefix, prefix)))


def growth(before: Entry | None, after: Entry | None) -> Holdings:
    old, new = (entry.size_bytes if entry else 0 for entry in (before, after))
    return Holdings(bool(after) - bool(before), new - old)


def check_fits_alone(caller: Caller, size_bytes: int) -> None:
    """As if the caller had stored nothing else."""
    for quota in caller.quotas:
        check_quota(quota, Holdings(0, 0), Holdings(0, size_bytes))


def check_growth(db: Connection, caller: Caller, by_name: dict[str, Holdings]) -> None:
    """Against the caller's own quota, and those of the tenants that the names belong to."""
    if not caller.key or all(max(more) <= 0 for more in by_name.values()):
        return
    prefixes = {prefix for name in by_name for prefix in prefixes_of(name)}
    binding: list[Key | TenantQuota] = [caller.key, *_read(db, prefixes).values()]
    for quota in binding:
        if quota.bounds_storage:
            own = [more for name, more in by_name.items() if name.startswith(quota.prefix)]
            more = Holdings(sum(m.adapters for m in own), sum(m.size_bytes for m in own))
            check_quota(quota, holdings(db, quota.prefix), more)


def holdings(db: Connection, prefix: str) -> Holdings:
    sums = select(func.count(versions.c.name.distinct()), func.sum(versions.c.size_bytes))
    adapters, size_bytes = db.execute(sums.where(is_under(db, versions.c.name, prefix))).one()
    return Holdings(adapters, int(size_bytes or 0))


def check_quota(quota: Key | TenantQuota, held: Holdings, more: Holdings) -> None:
    """A change that adds nothing passes, even if the prefix is over the quota."""
    bounds = (("max_adapters", quota.max_adapters), ("max_bytes", quota.max_bytes))
    for (what, most), now, added in zip(bounds, held, more, strict=True):
        if most is not None and added > 0 and now + added > most:
            raise ForbiddenError(
                f"this would take {quote(quota.prefix)} to {now + added}, over the "
                f"{quota.holder}'s {what} of {most}; remove an adapter or a version, or ask for a "
                "larger quota. Hidden names count too"
            )


def _read(db: Connection, only: Collection[str] | None = None) -> dict[str, TenantQuota]:
    query = select(quotas) if only is None else select(quotas).where(quotas.c.prefix.in_(only))
    return {row.prefix: TenantQuota(**row.terms) for row in db.execute(query) if row.prefix}


def _write(db: Connection, quota: TenantQuota) -> None:
    """A quota without bounds keeps its row, so that replicas hear of it."""
    values = {"terms": quota.model_dump(), "revision": keys.newest_revision(db) + 1}
    db.execute(quotas.delete().filter_by(prefix=quota.prefix))
    db.execute(quotas.insert().values(prefix=quota.prefix, **values))
