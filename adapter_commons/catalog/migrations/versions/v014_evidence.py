"""Adds what a version is judged by: a comparison, the figures of splits, and feedback."""

from secrets import token_hex

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    Double,
    Integer,
    String,
    cast,
    column,
    select,
    table,
)

revision = "014"
down_revision = "013"

_MEASURES: tuple[str, ...] = ("mistakes", "failures", "unfinished", "cut_off")
_MEASURES += ("first_token", "per_token", "feedback")
_names = table("names", column("name"), column("edition"), column("release", JSON))


def upgrade() -> None:
    for name, keys in (("tallies", ("split", "user_group")), ("timeline", ("minute",))):
        op.create_table(
            name,
            Column("name", String, primary_key=True),
            Column("version", Integer, primary_key=True),
            *(Column(key, BigInteger, primary_key=True) for key in keys),
            *(
                Column(f"{measure}_{part}", Double, nullable=False)
                for measure in _MEASURES
                for part in ("size", "total", "squares")
            ),
        )
    op.create_index("ix_timeline_minute", "timeline", ["minute"])
    op.create_table(
        "ratings",
        Column("reply", String, primary_key=True),
        Column("score", Double, nullable=False),
        Column("minute", BigInteger, nullable=False, index=True),
    )
    secrets = op.create_table(
        "secrets", Column("name", String, primary_key=True), Column("value", String, nullable=False)
    )
    op.execute(secrets.insert().values(name="replies", value=token_hex(32)))
    _number_splits()
    # This holds up readers, so it comes last.
    op.add_column("adapter_versions", Column("comparison", JSON))


def _number_splits() -> None:
    db = op.get_bind()
    released = select(_names).where(cast(_names.c.release, String) != "null")
    for name, edition, release in db.execute(released).all():
        release |= {"split": edition or 1, "rollout": None}
        db.execute(_names.update().filter_by(name=name).values(release=release))
