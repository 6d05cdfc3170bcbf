"""Adds the kind `embedder`, and rerankers among the classifiers. The schema stays as it is."""

revision = "012"
down_revision = "011"


def upgrade() -> None:
    pass
