"""The admin key's rotations, the last use of keys, and what a purge leaves of both."""

import asyncio

import pytest

from adapter_commons.catalog.admin_keys import GivenAdminKey
from adapter_commons.catalog.keys import hash_of
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.totals import UsageQuery
from adapter_commons.errors import UnauthorizedError
from adapter_commons.identity.callers import ADMIN, Caller
from adapter_commons.identity.keys import NewKey
from adapter_commons.identity.quotas import Bounds
from adapter_commons.store.folder import open_store
from adapter_server.releases import purging
from adapter_server.releases.replicas import Replicas
from adapter_server.startup.open_server import _has_keys
from adapter_server.tenants.ledger import Ledger
from tests.support.memory_workers import manager_in_memory
from tests.support.upkeep import files_with
from tests.unit.test_store import add, canonical


@pytest.fixture
def folder(tmp_path):
    with open_store(tmp_path, "m", 5) as folder:
        yield folder


def test_servers_with_any_secret_of_a_family_take_its_newest_and_others_take_none(folder):
    def admitted(flag):
        def admits(secret):
            try:
                return GivenAdminKey(flag).admits(secret, folder.catalog.admin_keys.read())
            except UnauthorizedError:
                return False

        return list(filter(admits, ("first", second, third, "fresh")))

    second, _ = folder.catalog.admin_keys.rotate(GivenAdminKey("first"), 0)
    third, _ = folder.catalog.admin_keys.rotate(GivenAdminKey(second), 60)
    assert admitted("first") == admitted(second) == admitted(third) == [second, third]
    assert admitted("fresh") == ["fresh"]
    assert files_with(hash_of("first").encode(), folder.path) == []


def test_a_keys_last_use_reaches_other_replicas_and_outlives_a_restart(tmp_path):
    async def listed_after_a_use():
        async with manager_in_memory(tmp_path) as (manager, _):
            secret, _ = manager.catalog.keys.create(NewKey(name="a", prefix="a/"), "admin")
            manager.catalog.keys.create(NewKey(name="idle", prefix="a/"), "admin")
            await manager.follower.poll()
            manager.follower.keyring.caller(secret)
        async with manager_in_memory(tmp_path) as (manager, _):
            return await manager.key_uses.listed()

    assert [bool(key.last_used_at) for key in asyncio.run(listed_after_a_use())] == [True, False]


def test_purging_the_only_tenant_does_not_open_the_server(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            manager.catalog.keys.create(NewKey(name="a", prefix="a/"), "admin")
            manager.catalog.erasure.erase("a/", "admin")
        async with manager_in_memory(tmp_path) as (manager, _):
            return manager.follower.keyring.was_used, await manager.key_uses.listed()

    assert (asyncio.run(run()), _has_keys(tmp_path)) == ((True, []), True)


def test_a_replica_that_was_cut_off_brings_no_usage_of_a_purged_tenant_back(folder, caplog):
    catalog, ledger = folder.catalog, Ledger(folder.catalog.totals)
    tenant = Caller("k", catalog.keys.create(NewKey(name="k", prefix="gone/"), "admin")[1])
    add(folder, "gone/a", canonical(1))

    def count():
        for caller in (tenant, ADMIN):
            ledger.add(caller, "gone/a", 1, 1, 1)
        asyncio.run(ledger.write())

    count(), catalog.erasure.erase("gone/", "admin"), count()
    rows = catalog.totals.read(UsageQuery(ADMIN), 0, 10)
    assert [(row.key, row.model, row.requests) for row in rows] == [("admin", "_other", 2)]
    assert "usage of a purged tenant" in caplog.text


def test_a_purge_gives_no_revision_of_the_keys_out_again(folder):
    folder.catalog.quotas.update("gone/", Bounds(max_adapters=1), "admin")
    before, _ = folder.catalog.keys.changes()
    folder.catalog.erasure.erase("gone/", "admin")
    assert folder.catalog.keys.changes()[0] > before and folder.catalog.quotas.read() == {}


def test_a_repeated_purge_still_waits_for_files_that_are_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(purging, "WAIT_SECONDS", 0)
    monkeypatch.setattr(purging, "COLLECTED_SECONDS", 0)

    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            parts = (manager.follower, manager.residency, manager.transients, lambda: "running")
            replicas = Replicas(manager.catalog.roster, *parts)
            parts = (manager.changes, replicas, manager.collector, manager.ledger)
            erase = purging.Purging(manager.folder, *parts).erase
            digest = add(manager.folder, "gone/a", canonical(1)).current.adapter.digest
            with manager.store.hold(digest):
                assert (await erase("gone/")).unfinished and (await erase("gone/")).unfinished
            assert (await erase("gone/")).unfinished == []
            assert files_with(digest.encode(), tmp_path) == []

    asyncio.run(run())


def test_a_replica_that_has_stalled_is_named_and_reports_no_purged_name(folder):
    catalog, report = folder.catalog, {"position": (0, 0), "host": "h", "resident": ["gone/a"]}
    catalog.roster.write("stalled", report)
    with catalog.database.transaction() as db:
        db.exec_driver_sql("UPDATE replicas SET seen_at = seen_at - 60")
    catalog.erasure.erase("gone/", "admin")
    assert (catalog.roster.forget_the_silent(), catalog.database.scrub()) == (["h"], True)
    catalog.roster.write("stalled", report)
    assert "stalled" in catalog.roster.read() and files_with(b"gone/", folder.path) == []


def test_the_plan_warns_of_a_watched_name_that_the_api_has_changed(folder):
    add(folder, "gone/a", canonical(1), Origin.WATCH, "files"), add(folder, "gone/a", canonical(2))
    assert folder.catalog.erasure.survey("gone/").declared == ["gone/a"]
