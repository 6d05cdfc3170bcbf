"""Records what each version replaced, and where a hidden name stood."""

from alembic import op
from sqlalchemy import Column, Integer

revision = "005"
down_revision = "004"


def upgrade() -> None:
    # Readers lock the tables in this order too, so none of them can deadlock with the upgrade.
    op.add_column("names", Column("hidden_version", Integer))
    op.add_column("versions", Column("replaced", Integer))
