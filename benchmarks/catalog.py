"""What a large PostgreSQL catalog costs one replica."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from adapter_commons.catalog import connections
from adapter_commons.catalog.database import Catalog
from benchmarks import adapters, page
from benchmarks.duels import duel
from benchmarks.servers import Ours
from tests.support.services import S3, Postgres

_MANY = 1_000_000
_FILL = """
INSERT INTO names (name, current_version, last_version, owner, revision)
    SELECT 'team/adapter-' || n, 1, 1, 'api', n FROM generate_series(1, {count}) n;
INSERT INTO adapter_versions (
    name, number, digest, kind, peft_type, size_bytes, virtual_tokens, rank, warnings, origin,
    created_at, has_chat_template, parts, replaced
) SELECT name, 1, encode(sha256(name::bytea), 'hex'), 'lora', 'LORA', 20000000, 0, 16, '[]', 'api',
    revision, false, '[]', 0 FROM names;
ANALYZE
"""
_FIRST_NAME, _FIRST_PAGE = "Finding a name right after the start", "The first page after that"
_READS = {"A later page": "/v1/adapters", "A search": "/v1/adapters?search=77"}


def run() -> list[str]:
    with ExitStack() as stack:
        postgres, s3 = stack.enter_context(Postgres()), stack.enter_context(S3())
        env = {**s3.env, "XDG_CACHE_HOME": stack.enter_context(TemporaryDirectory())}
        seen: dict[tuple[int, str], list[float]] = defaultdict(list)

        def start_seconds(count: int, *flags: str) -> float:
            with Ours(*flags, env=env) as server, server.thawed():
                asked = server.http.get(f"/v1/models/team/adapter-{count}").raise_for_status()
                seen[count, _FIRST_NAME].append(1000 * asked.elapsed.total_seconds())
                listed = server.http.get("/v1/adapters")
                assert listed.json()["total"] == count
                seen[count, _FIRST_PAGE].append(1000 * listed.elapsed.total_seconds())
                seen[count, "MB"].append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
                for title, path in _READS.items():
                    reply = server.http.get(path).raise_for_status()
                    seen[count, title].append(1000 * reply.elapsed.total_seconds())
            return server.start_seconds

        sides = (
            partial(start_seconds, count, "--catalog", _filled(postgres, count), "--store", prefix)
            for count, prefix in ((_MANY, s3.new_prefix()), (adapters.FEW, s3.new_prefix()))
        )
        starts = duel(*sides, 1.1, is_cost=True)

    def both(title: str) -> list[float]:
        return [median(seen[count, title]) for count in (adapters.FEW, _MANY)]

    (less, more), (ratio, _, result) = both("MB"), starts.cells
    seconds = (f"{median(samples):.1f} s" for samples in (starts.theirs, starts.ours))
    rows = [
        ["Start-up", *seconds, f"{ratio} times, at most 1.1", result],
        [
            *("API process", f"{less:.0f} MB", f"{more:.0f} MB"),
            *(f"{more - less:.0f} MB more, at most 200", page.verdict(more - less <= 200)),
        ],
        *(
            [title, *(f"{ms:.0f} ms" for ms in both(title)), "", ""]
            for title in (_FIRST_NAME, _FIRST_PAGE, *_READS)
        ),
    ]
    return [page.table(["", "8 names", "A million", "Target", "Result"], rows)]


def _filled(postgres: Postgres, count: int) -> str:
    database = connections.Postgres(url := postgres.new_database())
    Catalog(database, 5).migrate(may_create=True, may_upgrade=False)
    with database.transaction(long=True) as db:
        db.exec_driver_sql(_FILL.format(count=count))
    return url
