"""Records what each version replaced, and where a hidden name stood.

Replicas of revision 004 keep running beside it. They leave both columns empty, they do not serve a
hidden name, and they keep its files, since it still has its versions.
"""

from alembic import op
from sqlalchemy import Column, Integer

revision = "005"
down_revision = "004"


def upgrade() -> None:
    # Readers lock the tables in this order too, so none of them can deadlock with the upgrade.
    op.add_column("names", Column("hidden_version", Integer))
    op.add_column("versions", Column("replaced", Integer))
