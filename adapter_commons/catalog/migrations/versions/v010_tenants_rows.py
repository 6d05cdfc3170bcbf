"""Adds the indexes that find a tenant's rows, and the columns that bound them."""

from alembic import op
from sqlalchemy import BigInteger, Column, String, text

revision = "010"
down_revision = "009"

_BY_NAME = {"name": "text_pattern_ops"}


def upgrade() -> None:
    # The large indexes come first, since building one holds up no reader and a new column does.
    by_prefix = {"prefix": "text_pattern_ops"}
    op.create_index("ix_usage_prefix", "usage", ["prefix"], postgresql_ops=by_prefix)
    op.create_index(
        "ix_versions_sizes", "versions", ["name", "size_bytes"], postgresql_ops=_BY_NAME
    )
    op.create_index("ix_events_name", "events", ["name", "id"], postgresql_ops=_BY_NAME)
    _create_sparse_index("ix_names_hidden", "names", ["name"], "hidden_version", _BY_NAME)
    op.add_column("names", Column("removed_by", String))
    _create_sparse_index("ix_names_removed", "names", ["removed_by", "revision"], "removed_by", {})
    op.drop_index("ix_events_name_id", "events")
    op.add_column("events", Column("tenant", String))
    op.add_column("events", Column("tenant_bytes", BigInteger))
    _create_sparse_index("ix_events_tenant", "events", ["tenant", "tenant_bytes"], "tenant", {})
    op.create_table(
        "forgotten",
        Column("prefix", String, primary_key=True),
        Column("last_version", BigInteger, nullable=False),
        Column("revision", BigInteger, nullable=False),
    )


def _create_sparse_index(
    name: str, table: str, columns: list[str], needed: str, ops: dict[str, str]
) -> None:
    where = text(f"{needed} IS NOT NULL")
    op.create_index(
        name, table, columns, sqlite_where=where, postgresql_where=where, postgresql_ops=ops
    )
