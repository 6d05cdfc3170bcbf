"""What a server must know of the catalog before its engine starts, without reading every name."""

import json
from dataclasses import dataclass, replace

from sqlalchemy import Connection, String, cast, select

from adapter_commons.catalog import histories
from adapter_commons.catalog.records import History, Origin
from adapter_commons.catalog.rows import from_row
from adapter_commons.catalog.schema import names, versions
from adapter_commons.identity.adapter import Adapter

_BLANK = {"digest": "", "peft_type": "", "size_bytes": 0, "warnings": (), "made_from": None}


@dataclass(frozen=True)
class Survey:
    # The names that came from a flag or a watched folder, hidden or not.
    declared: dict[str, History]
    # Each kind and size among the stored parts of all other names. They have no digests. Names
    # that were unloaded count too, so that the engine has room when they are loaded again.
    sizes: set[Adapter]


def read(db: Connection) -> Survey:
    is_declared = names.c.owner != Origin.API
    declared = histories.read_all(db, is_declared)
    texts = (
        cast(column, String).label(column.name) for column in (versions.c.traits, versions.c.parts)
    )
    query = select(versions.c.kind, versions.c.rank, versions.c.virtual_tokens, *texts).distinct()
    if declared:
        query = query.where(versions.c.name.not_in(select(names.c.name).where(is_declared)))
    sizes = set()
    for row in db.execute(query):
        decoded = {"traits": json.loads(row.traits or "null"), "parts": json.loads(row.parts)}
        adapter = from_row({**_BLANK, "has_chat_template": False, **row._mapping, **decoded})
        sizes |= {replace(part, basis=None, **_BLANK) for part in adapter.stored}  # type: ignore[arg-type]
    return Survey(declared, sizes)
