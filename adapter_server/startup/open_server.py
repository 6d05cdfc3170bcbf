"""Keeps a server that had keys from starting without any, only because its model has changed."""

import sqlite3
from contextlib import closing
from pathlib import Path

from adapter_commons.errors import StartupError, quote
from adapter_commons.store.folder import base_model_of, default_path, model_identity

_CATALOG = "catalog.sqlite"


def check_may_be_open(model: str) -> None:
    """For a server with no key and no `--store`. Each model has a default store of its own."""
    own = default_path(model_identity(model))
    stores = sorted(catalog.parent for catalog in own.parent.glob(f"*/{_CATALOG}"))
    closed = [store for store in stores if store != own and _has_keys(store) is not False]
    if closed and not _has_keys(own):
        raise StartupError(
            f"the server of {quote(base_model_of(closed[0]))} needed keys, and this one would "
            "answer anyone; give --admin-key, or give --store DIR to run a separate server without "
            f"keys. If that model has only moved, give --store {closed[0]}"
        )


def _has_keys(store: Path) -> bool | None:
    """None if it cannot tell. It only reads, since that store may be in use, or be newer."""
    try:
        with closing(sqlite3.connect(f"{(store / _CATALOG).as_uri()}?mode=ro", uri=True)) as db:
            # Early catalogs have no such table.
            has_table = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'keys'").fetchone()
            return bool(has_table and db.execute("SELECT 1 FROM keys LIMIT 1").fetchone())
    except sqlite3.Error:
        return None
