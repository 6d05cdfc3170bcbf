"""The first schema. A released migration is never edited."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, ForeignKey, Integer, String

revision = "001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "names",
        Column("name", String, primary_key=True),
        Column("current_version", Integer),
        Column("last_version", Integer, nullable=False),
        Column("owner", String, nullable=False),
        Column("fingerprint", String),
        Column("revision", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "versions",
        Column("name", String, ForeignKey("names.name"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("digest", String, nullable=False, index=True),
        Column("kind", String, nullable=False),
        Column("peft_type", String, nullable=False),
        Column("size_bytes", BigInteger, nullable=False),
        Column("virtual_tokens", Integer, nullable=False),
        Column("rank", Integer, nullable=False),
        Column("warnings", JSON, nullable=False),
        Column("origin", String, nullable=False),
        Column("created_at", BigInteger, nullable=False),
    )
