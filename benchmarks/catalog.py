"""What a large PostgreSQL catalog costs one replica."""

import time
from collections.abc import Callable
from itertools import count
from statistics import median

import psutil

from adapter_commons.catalog import connections
from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.records import Origin
from adapter_commons.identity.adapter import Adapter, Kind
from adapter_server.lifecycle.registry import Registry
from benchmarks import page
from tests.support.services import Postgres

_NAMES = 1_000_000
_FILL = f"""
INSERT INTO names
    SELECT 'team/adapter-' || n, 1, 1, 'api', NULL, n FROM generate_series(1, {_NAMES}) n;
INSERT INTO versions
    SELECT name, 1, encode(sha256(name::bytea), 'hex'), 'lora', 'LORA', 20000000, 0, 16, '[]',
        'api', revision FROM names;
INSERT INTO copies SELECT digest || '-0', digest, 'stored', NULL FROM versions;
ANALYZE
"""


def run() -> list[str]:
    with Postgres() as postgres:
        database = connections.Postgres(postgres.new_database())
        catalog, registry = Catalog(database, 5), Registry([])
        catalog.migrate(may_create=True, may_upgrade=False)
        with database.transaction(long=True) as db:
            db.exec_driver_sql(_FILL)
        memory, started = psutil.Process().memory_info().rss, time.monotonic()
        registry.apply(catalog.changes()[1])
        read = time.monotonic() - started
        memory = psutil.Process().memory_info().rss - memory
        stored = registry.entry("team/adapter-1").current.adapter.digest
        adapter, numbers = Adapter(stored, Kind.LORA, "LORA", 1), count()

        row = [
            f"{read:.0f} s",
            f"{memory / 2**30:.1f} GiB",
            _median_ms(lambda: catalog.changes(_NAMES)),
            _median_ms(lambda: catalog.add(f"new-{next(numbers)}", adapter, Origin.API)),
            _median_ms(lambda: [name for name in registry.names if "77" in name.lower()]),
        ]
    headings = ["First read", "Memory", "A poll", "A change", "A search"]
    return [page.table(headings, [row])]


def _median_ms(work: Callable[[], object]) -> str:
    times = []
    for _ in range(21):
        started = time.monotonic()
        work()
        times.append(time.monotonic() - started)
    return f"{1000 * median(times):.1f} ms"
