"""Adds releases, events, keys and usage."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Date, String

revision = "007"
down_revision = "006"


def upgrade() -> None:
    op.add_column("names", Column("release", JSON))
    op.add_column("names", Column("edition", BigInteger))
    op.add_column("versions", Column("labels", JSON))
    op.add_column("versions", Column("source", String))
    op.add_column("versions", Column("added_by", String))
    op.create_table(
        "events",
        Column("id", BigInteger, primary_key=True, autoincrement=False),
        Column("time", BigInteger, nullable=False),
        Column("actor", String, nullable=False),
        Column("action", String, nullable=False),
        Column("name", String, nullable=False),
        Column("before", JSON),
        Column("after", JSON),
    )
    op.create_index("ix_events_name_id", "events", ["name", "id"])
    op.create_table(
        "keys",
        Column("hash", String, primary_key=True),
        Column("name", String, nullable=False, index=True),
        Column("terms", JSON, nullable=False),
        Column("revision", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "usage",
        Column("day", Date, primary_key=True),
        *(Column(name, String, primary_key=True) for name in ("key", "prefix", "model", "writer")),
        *(
            Column(name, BigInteger, nullable=False)
            for name in ("requests", "prompt_tokens", "completion_tokens")
        ),
    )
