"""Adds the base weights that servers have started with, and the verdicts of start-up proofs."""

from alembic import op
from sqlalchemy import BigInteger, Column, String

revision = "009"
down_revision = "008"


def upgrade() -> None:
    op.create_table(
        "base_weights",
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("fingerprint", String, nullable=False),
    )
    op.create_table(
        "verdicts",
        Column("key", String, primary_key=True),
        Column("verdict", String, nullable=False),
    )
