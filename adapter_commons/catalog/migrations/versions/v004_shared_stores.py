"""Adds what a store in a bucket needs. In a local store, the new tables stay empty."""

from alembic import op
from sqlalchemy import BigInteger, Column, String

revision = "004"
down_revision = "003"


def upgrade() -> None:
    op.create_index("ix_versions_kind", "versions", ["kind"])
    op.create_table("bucket", Column("store_id", String, primary_key=True))
    op.create_table(
        "copies",
        Column("key", String, primary_key=True),
        Column("digest", String, nullable=False, index=True),
        Column("state", String, nullable=False),
        Column("keep_until", BigInteger, index=True),
    )
