"""Adds shared names, drafts, tenants' quotas, rotated keys and the record of purges."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, String, cast, column, false, select, table

revision = "015"
down_revision = "014"

_names = table("names", column("name"), column("release", JSON))


def upgrade() -> None:
    op.create_table(
        "drafts",
        Column("prefix", String, primary_key=True),
        Column("mark", String, primary_key=True),
        Column("name", String, nullable=False),
        Column("adapter", JSON, nullable=False),
        Column("size_bytes", BigInteger, nullable=False),
        Column("source", String, nullable=False),
        Column("created_at", BigInteger, nullable=False),
    )
    op.create_table(
        "draft_parts",
        Column("prefix", String, primary_key=True),
        Column("mark", String, primary_key=True),
        Column("digest", String, primary_key=True, index=True),
    )
    op.create_table(
        "quotas",
        Column("prefix", String, primary_key=True),
        Column("terms", JSON, nullable=False),
        Column("revision", BigInteger, nullable=False),
    )
    op.create_table(
        "admin_keys",
        Column("hash", String, primary_key=True),
        Column("family", String, nullable=False),
        Column("expires_at", BigInteger),
        Column("revision", BigInteger, nullable=False),
    )
    op.create_table(
        "purges",
        Column("prefix_hash", String, primary_key=True),
        Column("last_version", BigInteger, nullable=False),
        Column("revision", BigInteger, nullable=False, index=True),
        Column("pending", JSON, nullable=False),
    )
    db = op.get_bind()
    released = select(_names).where(cast(_names.c.release, String) != "null")
    for name, release in db.execute(released).all():
        db.execute(_names.update().filter_by(name=name).values(release=release | {"shared": False}))
    # These hold up readers, so they come last.
    op.add_column("keys", Column("last_used_at", BigInteger))
    op.add_column("adapter_versions", Column("mark", String))
    op.add_column(
        "adapter_versions", Column("is_sealed", Boolean, nullable=False, server_default=false())
    )
