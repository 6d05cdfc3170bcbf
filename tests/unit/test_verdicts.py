"""Servers that start together on one store prove once."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from adapter_commons.store.folder import open_store
from tests.support.server import wait_until

_HOLDER = """
import sys
from pathlib import Path
from adapter_commons.catalog.connections import Postgres, Sqlite
place = sys.argv[1]
database = Postgres(place) if "://" in place else Sqlite(Path(place))
with database.try_lock("dead", 600) as is_ours:
    print(is_ours, flush=True)
    sys.stdin.read()
"""


def assert_one_proves_and_none_is_stuck(catalogs, place):
    """`place` is the catalog's file or URL."""
    together, provers, waiters = Barrier(len(catalogs)), [], []

    def start(catalog):
        together.wait()
        with catalog.verdicts.proving("ab", lambda: waiters.append(catalog)) as verdict:
            if verdict is None:
                provers.append(catalog)
                wait_until(lambda: len(waiters) == len(catalogs) - 1)
                catalog.verdicts.write("ab", verdict := '{"exact": true}')
        return verdict

    with ThreadPoolExecutor(len(catalogs)) as pool:
        assert set(pool.map(start, catalogs)) == {'{"exact": true}'}
    assert (len(provers), len(waiters)) == (1, len(catalogs) - 1)
    one, other = (catalog.verdicts for catalog in catalogs[:2])
    one.write("ab", "again")
    assert (other.read("ab"), other.read("cd")) == ("again", None)

    with pytest.raises(MemoryError), one.proving("failed"):
        raise MemoryError
    started = time.monotonic()
    with other.proving("failed", patience_seconds=60) as verdict:
        assert verdict is None and time.monotonic() - started < 30

    with one.proving("frozen"), other.proving("frozen", patience_seconds=2) as verdict:
        assert verdict is None

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _HOLDER, place], **pipes) as holder:
        assert holder.stdout.readline() == b"True\n"
        started = time.monotonic()
        with other.proving("dead", holder.kill, patience_seconds=60) as verdict:
            assert (verdict, holder.wait(5)) == (None, -9)
        assert time.monotonic() - started < 30


def test_one_server_proves_while_the_others_wait(tmp_path):
    with open_store(tmp_path, "m", 5) as one, open_store(tmp_path, "m", 5) as other:
        assert_one_proves_and_none_is_stuck(
            [one.catalog, other.catalog], one.path / "catalog.sqlite"
        )
