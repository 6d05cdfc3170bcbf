"""A shared store of an earlier release, and replicas that meet a newer catalog."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from adapter_commons.catalog.upgrades import NewerCatalogError
from adapter_commons.errors import (
    StartupError,
    UnauthorizedError,
)
from adapter_commons.identity.callers import ADMIN
from adapter_commons.identity.keys import NewKey
from tests.support.fleet import digest_of
from tests.support.memory_workers import manager_in_memory
from tests.support.server import wait_until
from tests.unit.test_manager import use
from tests.unit.test_store import add, canonical
from tests.unit.test_upgrades import REVISIONS, assert_opens_whole

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("revision", REVISIONS)
def test_the_store_of_a_release_opens_whole(fleet, revision):
    fleet.restore(f"shared-format-1-catalog-{revision}")
    files, replica = fleet.weights(), fleet.replica()
    fleet.sql("UPDATE copies SET keep_until = 0")
    replica.remote.sweep(())
    assert fleet.weights() == files
    assert_opens_whole(replica, revision)


def test_an_upgrade_waits_for_a_reader_and_then_fences_off_the_releases_before_011(fleet):
    fleet.restore("shared-format-1-catalog-004")
    with pytest.raises(StartupError, match="not 'other'"):
        fleet.replica(model="other")
    with psycopg.connect(fleet.catalog) as older, ThreadPoolExecutor() as pool:
        assert older.execute("SELECT * FROM alembic_version").fetchall() == [("004",)]
        older.commit()
        older.execute("SELECT max(revision) FROM names")
        opening = pool.submit(fleet.replica)
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        wait_until(lambda: older.execute(waiting).fetchone()[0])
        assert older.execute("SELECT count(*) FROM versions").fetchone() == (7,)
        older.commit()
        opening.result()
        # Those releases read this table before each change, and before they doom a copy.
        with pytest.raises(psycopg.errors.UndefinedTable):
            older.execute("SELECT count(*) FROM versions")


def test_a_replica_that_finds_a_newer_catalog_serves_what_it_knew_and_takes_no_change(fleet):
    writer, replica = fleet.replica(), fleet.replica()
    known = {name: digest_of(add(writer, name, canonical(at))) for at, name in enumerate("ab")}
    secret, _ = writer.catalog.keys.create(NewKey(name="k", prefix="k/"), "admin")
    catalog = replica.catalog

    async def run():
        async with manager_in_memory(None, folder=replica) as (manager, _):
            # The next release keeps versions elsewhere, and it revokes the key.
            with writer.catalog.database.transaction() as db:
                db.exec_driver_sql("""
                    UPDATE alembic_version SET version_num = '999';
                    DELETE FROM adapter_versions; UPDATE names SET revision = revision + 2;
                    UPDATE keys SET revision = 2, terms = terms::jsonb || '{"revoked_at": 1}'
                """)
            await manager.leasing.catch_up("new")
            with pytest.raises(NewerCatalogError, match="replace this one"):
                manager.leasing.lease("new")
            with pytest.raises(UnauthorizedError):
                manager.follower.keyring.caller(secret)
            fleet.let_the_grace_time_pass()
            replica.remote.sweep(())
            assert replica.store.digests() == set()
            assert {name: await use(manager, name) for name in known} == known
            for change in (
                manager.changes.remove("a"),
                manager.changes.add_made("c", lambda: canonical(9)),
            ):
                with pytest.raises(NewerCatalogError):
                    await change
            manager.ledger.add(ADMIN, "a", 1, 2, 3)

    asyncio.run(run())
    for refused in (
        lambda: catalog.keys.create(NewKey(name="l", prefix="l/"), "admin"),
        lambda: catalog.histories(["a"]),
        lambda: catalog.is_referenced(known["a"]),
        catalog.entries,
        catalog.events.read,
    ):
        with pytest.raises(NewerCatalogError):
            refused()
    assert len(fleet.weights()) == 2
    assert [row["requests"] for row in catalog.totals.rows()] == [1]
    catalog.roster.write("old", {"position": [2, 2]})
    assert list(catalog.roster.read()) == ["old"]
