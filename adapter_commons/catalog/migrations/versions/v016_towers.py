"""Adds LoRAs with a trained vision tower, which an older release would apply wrongly.

A version that was stored without its tower gets a warning that says how to get the rest. It also
loses its mark, so that `apply` reads its source again.
"""

from alembic import op
from sqlalchemy import JSON, ColumnElement, String, cast, column, func, select, table, tuple_

revision = "016"
down_revision = "015"

FORMER_WARNING = (
    "it has trained the vision tower or its projector, which cannot be applied here, so it is "
    "served for text alone"
)
WARNING = (
    "it was stored without the tower that it has trained, so it is served for text alone; add it "
    "again from the folder that training saved"
)
_versions = table("adapter_versions", *map(column, ("warnings", "parts", "mark")))
_drafts = table("drafts", *map(column, ("prefix", "mark", "adapter")))
_draft_parts = table("draft_parts", *map(column, ("prefix", "mark")))


def upgrade() -> None:
    texts = {name: _reworded(_versions.c[name]) for name in ("warnings", "parts")}
    op.execute(_versions.update().where(_warns(_versions.c.warnings)).values(mark=None, **texts))
    stale = select(_drafts.c.prefix, _drafts.c.mark).where(_warns(_drafts.c.adapter))
    op.execute(_draft_parts.delete().where(tuple_(*_draft_parts.c).in_(stale)))
    op.execute(_drafts.delete().where(_warns(_drafts.c.adapter)))


def _warns(value: ColumnElement[object]) -> ColumnElement[bool]:
    return cast(value, String).contains(FORMER_WARNING)


def _reworded(value: ColumnElement[object]) -> ColumnElement[object]:
    """SQLite keeps JSON as text, and would make a number of it in a cast."""
    text = func.replace(cast(value, String), FORMER_WARNING, WARNING)
    return text if op.get_bind().dialect.name == "sqlite" else cast(text, JSON)
