"""Adds the kind `embedding`. The schema stays as it is."""

revision = "003"
down_revision = "002"


def upgrade() -> None:
    pass
