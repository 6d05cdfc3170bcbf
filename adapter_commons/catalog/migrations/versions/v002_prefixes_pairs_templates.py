"""Adds the kinds `prefix` and `pair`, merges, and chat templates."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, String, false

revision = "002"
down_revision = "001"


def upgrade() -> None:
    op.add_column(
        "versions", Column("has_chat_template", Boolean, nullable=False, server_default=false())
    )
    op.add_column("versions", Column("made_from", String))
    op.add_column("versions", Column("parts", JSON, nullable=False, server_default="[]"))
