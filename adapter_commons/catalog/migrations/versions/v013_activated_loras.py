"""Adds activated LoRAs, which an older release would take for plain ones. The schema stays."""

revision = "013"
down_revision = "012"


def upgrade() -> None:
    pass
