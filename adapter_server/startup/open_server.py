"""Keeps a server that had keys from starting without any, only because its model has changed."""

import sqlite3
from contextlib import closing
from pathlib import Path

from platformdirs import user_data_path

from adapter_commons.errors import StartupError, quote
from adapter_commons.store.folder import base_model_of, model_identity


def check_may_be_open(model: str) -> None:
    """For a server with no key and no `--store`. Each model has a default store of its own."""
    catalogs = sorted(user_data_path("adapter-server").glob("*/catalog.sqlite"))
    closed = [base_model_of(catalog.parent) for catalog in catalogs if _has_keys(catalog)]
    if closed and model_identity(model) not in closed:
        raise StartupError(
            f"the server of {quote(closed[0])} needed keys, and this one would answer anyone; "
            "give --admin-key, or give --store DIR to run a separate server without keys"
        )


def _has_keys(catalog: Path) -> bool:
    """It only reads, since that store may be in use, or be of another release."""
    try:
        with closing(sqlite3.connect(f"{catalog.as_uri()}?mode=ro", uri=True)) as db:
            return bool(db.execute("SELECT 1 FROM keys LIMIT 1").fetchone())
    except sqlite3.Error:  # Early catalogs have no such table.
        return False
