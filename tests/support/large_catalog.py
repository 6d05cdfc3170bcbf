"""A server on a large catalog, whose read of all names waits until the test lets it go."""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from adapter_commons.catalog.database import Catalog

# A variable that names a file. The read starts once that exists.
MAY_READ = "TESTS_MAY_READ"
COPIES = 50_000
_COPY = f"""
CREATE TEMP TABLE more AS WITH RECURSIVE numbers(n) AS
    (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {COPIES})
    SELECT 'zz/' || n AS name FROM numbers;
INSERT INTO names (name, current_version, last_version, owner, revision)
    SELECT name, 1, 1, 'api', 1 FROM more;
INSERT INTO adapter_versions SELECT more.name, number, digest, kind, peft_type, size_bytes,
    virtual_tokens, rank, warnings, origin, created_at, has_chat_template, made_from, parts,
    replaced, traits, labels, source, added_by, comparison, mark, is_sealed
    FROM more, adapter_versions AS original WHERE original.name = '{{name}}' AND number = 1;
"""


def add_copies(store, name):
    """Of its first version, as `zz/1` and so on. No server that runs already hears of them."""
    with closing(sqlite3.connect(store / "catalog.sqlite", timeout=30)) as database:
        database.executescript(_COPY.format(name=name))


def read_when_allowed(catalog, read=Catalog.entries):
    while not Path(os.environ[MAY_READ]).exists():
        time.sleep(0.05)
    return read(catalog)


if __name__ == "__main__":
    from adapter_server.cli import main

    Catalog.entries = read_when_allowed
    main()
