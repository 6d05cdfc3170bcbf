"""Adds the table in which replicas say how far they are."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, String

revision = "008"
down_revision = "007"


def upgrade() -> None:
    op.create_table(
        "replicas",
        Column("id", String, primary_key=True),
        Column("seen_at", BigInteger, nullable=False),
        Column("report", JSON, nullable=False),
    )
