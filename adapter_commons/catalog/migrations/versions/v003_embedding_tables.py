"""Adds the kind `embedding`. The schema stays, but older releases must refuse the store."""

revision = "003"
down_revision = "002"


def upgrade() -> None:
    pass
