"""Rewrites what was stored for the sake of older replicas, or by them, and fences those off.

Their collectors find a version's parts only under the kinds `pair` and `embedding`, and would
delete the files of all other parts. So the table of versions gets a new name. Each change and each
collection of theirs then fails and is rolled back, and they serve as if the database were down.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from alembic import op
from sqlalchemy import JSON, Select, String, bindparam, cast, column, select, table, text

revision = "011"
down_revision = "010"

_BATCH = 5000
_names = table(
    "names", *map(column, ("name", "current_version", "hidden_version")), column("release", JSON)
)
_versions = table(
    "versions",
    *map(column, ("name", "number", "kind")),
    column("traits", JSON),
    column("parts", JSON),
)
# Revision 004 did not record what a version replaced, and rolled back to the next lower number.
# A staged version (-1) is passed over. So are all with a record, if one of them has replaced this
# version or a later one, since the rollbacks would otherwise lead in a circle.
_RECORD_REPLACED = """
UPDATE versions SET replaced = coalesce(found.lower, 0) FROM (
    SELECT name, number, CASE
        WHEN max(replaced) OVER below >= number
        THEN max(CASE WHEN replaced IS NULL THEN number END) OVER below
        ELSE max(CASE WHEN replaced IS NULL OR replaced != -1 THEN number END) OVER below
    END AS lower
    FROM versions WHERE name IN (SELECT name FROM versions WHERE replaced IS NULL)
    WINDOW below AS (
        PARTITION BY name ORDER BY number ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
) AS found
WHERE versions.replaced IS NULL AND versions.name = found.name AND versions.number = found.number
"""
# A replica of revision 004 could add a removed name again, and leave that column as it was.
_CLEAR_REMOVED_BY = """
UPDATE names SET removed_by = NULL
WHERE removed_by IS NOT NULL AND EXISTS (SELECT 1 FROM versions WHERE versions.name = names.name)
"""


def upgrade() -> None:
    _write_true_kinds()
    _mend_releases()
    op.execute(_RECORD_REPLACED)
    op.execute(_CLEAR_REMOVED_BY)
    with_parts = text("substr(CAST(parts AS VARCHAR), 2, 1) = '{'")
    op.create_index(
        "ix_versions_with_parts",
        "versions",
        ["number"],
        sqlite_where=with_parts,
        postgresql_where=with_parts,
    )
    # These two hold up readers, so they come last.
    op.drop_index("ix_versions_kind", "versions")
    op.rename_table("versions", "adapter_versions")


def _write_true_kinds() -> None:
    """`embedding` stood for every kind that some release could not read, also in a pair's parts."""
    suspects = select(_versions).where(_versions.c.kind.in_(("embedding", "pair")))
    change = _versions.update().filter_by(name=bindparam("of"), number=bindparam("at"))
    for rows in _batches(suspects.where(_versions.c.traits.is_not(None))):
        values = [_true(row._mapping) | {"of": row.name, "at": row.number} for row in rows]
        op.get_bind().execute(change, values)


def _true(row: Any) -> dict[str, Any]:
    traits = dict(row.get("traits") or {})
    kind = traits.pop("kind", row["kind"])
    parts = [part | _true(part) for part in row["parts"]]
    return {"kind": "classifier" if "classes" in traits else kind, "traits": traits, "parts": parts}


def _mend_releases() -> None:
    """Ends the aliases and splits of versions that a replica of revision 004 has dropped, and the
    splits that give the current version all the traffic.
    """
    released = select(_names).where(cast(_names.c.release, String) != "null")
    db = op.get_bind()
    for rows in _batches(released):
        numbers = select(_versions.c.name, _versions.c.number)
        numbers = numbers.where(_versions.c.name.in_([row.name for row in rows]))
        kept, values = set(map(tuple, db.execute(numbers))), []
        for name, current, hidden, old in rows:
            split = set(map(int, old["traffic"]))
            has_split = split != {current or hidden} and all(
                (name, number) in kept for number in split
            )
            new = {
                "aliases": {a: n for a, n in old["aliases"].items() if (name, n) in kept},
                "traffic": old["traffic"] if has_split else {},
            }
            values.append({"of": name, "release": {"is_rolled_back": False} | old | new})
        db.execute(_names.update().filter_by(name=bindparam("of")), values)


def _batches(query: Select[Any]) -> Iterator[Sequence[Any]]:
    """SQLite may give a row again that was changed meanwhile. A second rewrite changes nothing."""
    return op.get_bind().execute(query.execution_options(yield_per=_BATCH)).partitions()
