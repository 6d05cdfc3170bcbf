"""What a tenant can learn from others, leave behind, and make others wait for."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager
from datetime import date, timedelta

import pytest
import sqlalchemy

from adapter_commons.catalog import events, quota, removals, schema
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import Arrival, Author, Update
from adapter_commons.catalog.totals import UsageQuery
from adapter_commons.errors import BusyError, RequestError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.callers import ADMIN, Caller
from adapter_commons.identity.keys import Key, KeyRole
from adapter_commons.store.folder import open_store
from adapter_commons.worker.device_slots import SlotReport
from adapter_server.catalog_copy.follower import Follower
from adapter_server.catalog_copy.registry import Registry
from adapter_server.releases import archives, collector
from adapter_server.releases.changes import Adding
from adapter_server.releases.replicas import Replicas
from adapter_server.serving.records import Account
from adapter_server.tenants import ledger
from tests.support.memory_workers import manager_in_memory
from tests.unit.test_nothing_lost import add
from tests.unit.test_store import canonical

A, B = (
    Caller(name, Key(name=name, prefix=f"{name}/", role=KeyRole.MANAGE, created_at=0))
    for name in "ab"
)


@pytest.fixture
def folder(tmp_path):
    with open_store(tmp_path, "m", 5) as folder:
        yield folder


def add_as(folder, caller, name):
    with folder.store.put(canonical(1)) as stored:
        return folder.catalog.add(name, stored, Origin.API, author=Author(caller))


def rows_in(folder, table):
    with folder.catalog.database.transaction(writes=False) as db:
        return db.execute(sqlalchemy.select(table)).all()


def test_a_tenant_sees_the_same_whether_or_not_another_has_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "_GRACE_SECONDS", 0)

    async def seen_by_b(a_weights):
        async with manager_in_memory(tmp_path / str(a_weights)) as (manager, _):
            parts = (manager.follower, manager.residency, manager.transients)
            replicas, seen = Replicas(manager.catalog.roster, *parts, lambda: "running"), []

            async def use(name):
                with manager.leasing.lease(name, caller=A if A.sees(name) else B) as lease:
                    async with lease.running():
                        digests = [lease.versions[0].adapter.digest]
                        manager.residency.slots[Kind.SOFT_PROMPT] = SlotReport(digests)

            async def look():
                info = manager.descriptions.of(manager.registry.entry("b/x"), B)
                loaded = await manager.descriptions.names(loaded=True, caller=B)
                resident = (await replicas.listed(0, B)).data[0].resident
                seen.append((info.residency, loaded, resident, await manager.descriptions.slots(B)))

            await add(manager, a_weights, name="a/x"), await add(manager, 3, name="a/y")
            await use("a/x"), await add(manager, 1, name="b/x"), await look()
            await add(manager, 1, Arrival(warm=True), "b/x"), await look()
            await use("b/x"), await look()
            await use("a/y"), await use("a/x"), await look()
            await use("b/x"), await manager.changes.remove("b/x")
            await manager.collector.collect(), await add(manager, 1, name="b/x"), await look()
            return seen

    same, other = asyncio.run(seen_by_b(1)), asyncio.run(seen_by_b(2))
    assert same == other
    assert [residency for residency, *_ in same] == ["disk", "host", "device", "disk", "disk"]


def test_a_tenant_does_not_hear_that_anothers_load_failed(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            await add(manager, 1, name="a/x")
            entry = await add(manager, 1, name="b/x")
            for file in manager.store.path(entry.digests[0]).iterdir():
                file.write_text("damaged")
            await asyncio.gather(manager.changes.rollback("a/x", 1), return_exceptions=True)
            assert "damaged" in manager.descriptions.of(entry, ADMIN).error
            assert manager.descriptions.of(entry, B).error is None
            with pytest.raises(RequestError):
                manager.leasing.lease("b/x+b/x", caller=B, account=Account(B))
            assert "damaged" in manager.descriptions.of(entry, B).error

    asyncio.run(run())


def assert_a_tenants_records_are_bounded(folder, monkeypatch):
    monkeypatch.setattr(events, "KEPT_TENANT_BYTES", 20_000)
    monkeypatch.setattr(removals, "KEPT_REMOVALS", 4)
    catalog, registry = folder.catalog, Registry([])
    add_as(folder, B, "b/x"), catalog.remove("b/x", Origin.API, Author(B))
    first_etag = add_as(folder, A, "a/0").etag

    async def run():
        await (lagging := Follower(catalog, registry, registry.apply)).start(may_defer=False)
        assert registry.names == ["a/0"]
        for name in (f"a/{at}" for at in range(12)):
            add_as(folder, A, name)
            for text in "xyz":
                labels = {f"l{at}": text * 256 for at in range(4)}
                catalog.update(name, Update(labels=labels), None, Author(A))
            catalog.remove(name, Origin.API, Author(A))
        await lagging.poll()

    asyncio.run(run())
    own = catalog.events.read(prefix="a/")
    assert 15_000 < sum(len(event.model_dump_json()) for event in own) < 23_000
    assert (own[-1].name, own[-1].action) == ("a/11", "remove")
    assert [event.action for event in catalog.events.read(prefix="b/")] == ["add", "remove"]
    assert len(rows_in(folder, schema.names)) == 4 + 1
    assert registry.names == []
    # No number and no ETag is used twice, and other tenants' names still start at 1.
    again = add_as(folder, ADMIN, "a/0")
    assert again.current.number > 1 and again.etag != first_etag
    assert add_as(folder, ADMIN, "b/new").current.number == 1


def test_a_tenants_events_and_removed_names_are_bounded(folder, monkeypatch):
    assert_a_tenants_records_are_bounded(folder, monkeypatch)


def test_made_up_models_share_a_row_and_lose_no_count(folder, monkeypatch):
    monkeypatch.setattr(ledger, "TENANT_ROWS", 4)
    monkeypatch.setattr(ledger, "_ROWS_IN_MEMORY", 3)
    book = ledger.Ledger(folder.catalog.totals, lambda prefix: 1)
    for at in range(100):
        book.add(A, f"a/x@alias{at}", 1, 2, 3), book.add(B, "b/x", 1, 2, 3)
    asyncio.run(book.close())
    rows = folder.catalog.totals.read(UsageQuery(A), 0, 100)
    assert [(row.model, row.requests) for row in rows[:2]] == [("_other", 94), ("a/x@alias0", 1)]
    assert len(rows_in(folder, schema.usage)) == 7 + 1


def assert_usage_is_read_whole_while_a_writer_has_the_turn(folder):
    async def run():
        async with manager_in_memory(None, folder=folder) as (manager, _):
            manager.ledger.add(A, "a/x", 1, 10, 0)
            await manager.ledger.write()
            with folder.catalog.database.transaction():
                for caller, model in ((A, "a/x"), (A, "a/y"), (B, "b/x")):
                    manager.ledger.add(caller, model, 1, 5, 0)
                rows = await manager.reports.usage(UsageQuery(A), 0, 9)
            assert [(row.model, row.prompt_tokens) for row in rows] == [("a/x", 15), ("a/y", 5)]

    asyncio.run(run())


def test_usage_is_read_whole_while_a_writer_has_the_turn(folder):
    assert_usage_is_read_whole_while_a_writer_has_the_turn(folder)


def crowd_the_catalog(folder, count):
    """With the rows of tenants whose prefixes sort before and after that of `B`."""
    add_as(folder, B, "b/x")
    (version,), (name,) = (rows_in(folder, table) for table in (schema.versions, schema.names))
    (event,), names = rows_in(folder, schema.events), [f"{p}/{at}" for p in "Bc" for at in count]
    hidden = {"current_version": None, "hidden_version": 1}
    with folder.catalog.database.transaction(long=True) as db:
        db.execute(schema.names.insert(), [{**name._mapping, **hidden, "name": n} for n in names])
        db.execute(schema.versions.insert(), [{**version._mapping, "name": n} for n in names])
        more = [{**event._mapping, "id": at, "name": n} for at, n in enumerate(names, 2)]
        db.execute(schema.events.insert(), more)
    counts = {"key": "k", "writer": "w", "requests": 1, "prompt_tokens": 1, "completion_tokens": 1}
    days = (date(2020, 1, 1) + timedelta(at % 50) for at in range(len(names) + 1))
    rows = zip(days, [*names, "b/x"], strict=True)
    folder.catalog.totals.write(
        [{"day": d, "prefix": n[:2], "model": n, **counts} for d, n in rows]
    )


def read_all_of_b(catalog):
    assert [row.model for row in catalog.totals.read(UsageQuery(B), 0, 9)] == ["b/x"]
    for order in (False, True):
        found = catalog.events.read(prefix="b/", limit=9, newest_first=order)
        assert [event.name for event in found] == ["b/x"]
    with catalog.database.transaction(writes=False) as db:
        assert quota.holdings(db, "b/").adapters == 1
    assert catalog.hidden("b/") == {}


def test_a_tenants_reads_cost_what_its_own_rows_do(folder):
    crowd_the_catalog(folder, range(3000))
    instructions = []

    def count(connection, *_):
        connection.set_progress_handler(lambda: instructions.append(1), 1)

    sqlalchemy.event.listen(folder.catalog.database.engine, "checkout", count)
    read_all_of_b(folder.catalog)
    assert 0 < len(instructions) < 3000


@contextmanager
def released_at_the_end():
    release = threading.Event()
    try:
        yield release
    finally:
        release.set()


def test_a_tenants_slow_reports_hold_up_no_others(tmp_path, monkeypatch):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _), asyncio.timeout(20):
            with released_at_the_end() as release:
                totals = manager.catalog.totals
                monkeypatch.setattr(
                    totals, "read", lambda asked, *_: asked.caller is B or release.wait()
                )
                flood = asyncio.gather(
                    *(manager.reports.usage(UsageQuery(A), 0, 9) for _ in range(16))
                )
                await asyncio.sleep(0.05)
                assert await manager.reports.usage(UsageQuery(B), 0, 9)
            await flood

    asyncio.run(run())


def test_a_tenants_slow_adds_hold_up_no_others(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _), asyncio.timeout(20):
            with released_at_the_end() as release:

                def slowly():
                    return release.wait() and canonical(1)

                made, adding = manager.changes.add_made, Adding(Author(A))
                flood = asyncio.gather(*(made(f"a/{at}", slowly, (), adding) for at in range(9)))
                await asyncio.sleep(0.05)
                await add(manager, 2, name="b/x", author=Author(B))
                assert manager.registry.names == ["b/x"]
            await flood

    asyncio.run(run())


def test_a_change_waits_for_one_of_each_other_tenant(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            await add(manager, 1, name="a/x"), await add(manager, 1, name="b/x")
            with released_at_the_end() as release:
                blocked = asyncio.create_task(manager.changes.in_catalog(release.wait))
                changes = []
                for name, caller, count in (("a/x", A, 10), ("b/x", B, 1)):
                    for at in range(count):
                        label = Update(labels={"at": str(at)})
                        change = manager.changes.update(name, label, Author(caller))
                        changes.append(asyncio.create_task(change))
                    await manager.follower.poll(), await manager.follower.poll()
            await asyncio.gather(blocked, *changes)
            assert [event.actor for event in manager.catalog.events.read(after=2)].index("b") == 1

    asyncio.run(run())


def test_unread_exports_are_bounded_and_hold_up_no_others(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _), asyncio.timeout(20):
            await add(manager, 1, name="a/x"), await add(manager, 1, name="b/x")
            zips, unread = archives.Archives(manager.exporter), asyncio.Event()
            made = asyncio.Semaphore(0)

            async def export(model, caller):
                with ExitStack() as stack:
                    await zips.make(model, None, caller, stack)
                    made.release()
                    await unread.wait()

            flood = asyncio.gather(*(export("a/x", A) for _ in range(archives.MAX_ASKED)))
            await made.acquire(), await made.acquire()
            with pytest.raises(BusyError):
                await export("a/x", A)
            with ExitStack() as stack:
                await zips.make("b/x", None, B, stack)
                files = [file.name for file in (tmp_path / "scratch").glob("*/*")]
                assert files == ["files.zip"] * (archives.MAX_ON_DISK + 1)
            unread.set()
            await flood
            await export("a/x", A)
            assert not list((tmp_path / "scratch").iterdir())

    asyncio.run(run())
