"""How much a key may store under its prefix."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from adapter_commons.catalog.prefixes import is_under
from adapter_commons.catalog.schema import versions
from adapter_commons.errors import ForbiddenError, quote
from adapter_commons.identity.callers import Key


class Holdings(NamedTuple):
    adapters: int
    size_bytes: int


def has_quota(key: Key) -> bool:
    return key.max_adapters is not None or key.max_bytes is not None


def holdings(db: Connection, prefix: str) -> Holdings:
    sums = select(func.count(versions.c.name.distinct()), func.sum(versions.c.size_bytes))
    adapters, size_bytes = db.execute(sums.where(is_under(db, versions.c.name, prefix))).one()
    return Holdings(adapters, int(size_bytes or 0))


def check_quota(key: Key, held: Holdings, more: Holdings) -> None:
    """A change that adds nothing passes, even if the prefix is over the quota."""
    bounds = (("max_adapters", key.max_adapters), ("max_bytes", key.max_bytes))
    for (what, most), now, added in zip(bounds, held, more, strict=True):
        if most is not None and added > 0 and now + added > most:
            raise ForbiddenError(
                f"this would take {quote(key.prefix)} to {now + added}, over the key's {what} of "
                f"{most}; remove an adapter or a version, or ask for a larger quota. Hidden names "
                "count too"
            )
