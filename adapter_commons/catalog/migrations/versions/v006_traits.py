"""Adds the kinds `token_rows` and `tokenizer`, vocabularies, heads and scaled LoRAs."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "006"
down_revision = "005"


def upgrade() -> None:
    op.add_column("versions", Column("traits", JSON))
