"""Backups, checks and purges on PostgreSQL with a bucket. The workers are in memory."""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import count

import psycopg
import pytest

from adapter_commons.catalog import connections, copies
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import Arrival
from adapter_commons.errors import ConflictError, OutageError, StartupError
from adapter_commons.identity.keys import NewKey
from adapter_commons.identity.quotas import Bounds
from adapter_commons.shared.opening import open_shared_store
from adapter_commons.sources.peft_layout import WEIGHTS_FILE
from adapter_commons.store.folder import open_store
from adapter_commons.upkeep import checking
from adapter_commons.upkeep.backing_up import backup_chunks
from adapter_commons.upkeep.backup_file import save_backup
from adapter_commons.upkeep.checking import check_store
from adapter_commons.upkeep.restoring import mend, restore
from adapter_server.releases.purging import Purging
from adapter_server.releases.replicas import Replicas
from tests.support.fleet import Fleet, digest_of
from tests.support.memory_workers import manager_in_memory
from tests.support.server import run_cli, wait_until
from tests.support.upkeep import files_with, state_after, storm
from tests.unit.test_backups import assert_restores_whole, interrupted
from tests.unit.test_store import add, canonical
from tests.unit.test_upgrades import STORES

pytestmark = pytest.mark.slow


def test_a_local_stores_backup_becomes_a_shared_store_and_comes_back_whole(fleet, tmp_path):
    where = ["--store", fleet.url, "--catalog", fleet.catalog]
    assert run_cli("restore", STORES / "backup-1.zip", *where).returncode == 0
    replica = fleet.replica()
    assert_restores_whole(replica.catalog)
    fleet.sql("UPDATE copies SET keep_until = 0")
    replica.remote.sweep(())
    assert "no fault" in run_cli("check-store", *where).stdout
    assert run_cli("backup", tmp_path / "b.zip", *where).returncode == 0
    restore(tmp_path / "b.zip", tmp_path / "local", None)
    with open_store(tmp_path / "local", "m", 5) as local:
        assert_restores_whole(local.catalog)


def test_backups_from_a_storm_that_deletes_at_once_are_whole(fleet, postgres, s3, tmp_path):
    source, values = fleet.replica(keep=2), count()

    def change(numbers):
        name = f"n{numbers.randrange(5)}"
        if numbers.random() < 0.15:
            dropped = source.catalog.remove(name, Origin.API)
        else:
            with source.store.put(canonical(next(values))) as stored:
                staging = Arrival(activate=numbers.random() < 0.8)
                dropped = source.catalog.add(name, stored, Origin.API, arrival=staging).dropped
        # Only a backup's own holds keep files from this.
        source.delete({version.adapter.digest for version in dropped} - set(source.store.held()))

    with storm(change) as made:
        wait_until(lambda: len(made) > 20)
        backups = [save_backup(backup_chunks(source), tmp_path / f"{at}.zip") for at in range(4)]
    assert len({backup.size_bytes for backup in backups}) > 1
    for at, backup in enumerate(backups):
        with ExitStack() as stack:
            other = Fleet(postgres, s3, stack)
            where = (other.url, other.catalog) if at % 2 else (tmp_path / str(at), None)
            assert restore(backup.path, *where).lacking == []
            new = other.replica() if at % 2 else stack.enter_context(open_store(where[0], "m", 5))
            events = new.catalog.events.read()[:-1]
            assert events == source.catalog.events.read()[: len(events)]
            assert state_after(events) == {
                name: [
                    entry.current and entry.current.number,
                    {str(version.number): version.adapter.digest for version in entry.versions},
                    *({}, {}),
                ]
                for name, entry in new.catalog.entries().items()
            }
            assert check_store(new).findings == []


def test_the_bucket_is_checked_behind_an_intact_cache_and_mended(fleet, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "SETTLING_SECONDS", 0)
    replica = fleet.replica()
    digests = [digest_of(add(replica, name, canonical(at))) for at, name in enumerate("ab")]
    backup = save_backup(backup_chunks(replica), tmp_path)
    damaged, lost = (f"{fleet.url}/{replica.place(digest)}/{WEIGHTS_FILE}" for digest in digests)
    s3.files.pipe_file(damaged, b"other"), s3.files.rm_file(lost)
    s3.files.pipe_file(stray := f"{fleet.url}/adapters/left-behind/{WEIGHTS_FILE}", b"x")
    found = sorted((each.kind, each.versions) for each in check_store(replica).findings)
    assert found == [("damaged", ["a@1"]), ("missing", ["b@1"]), ("orphaned", [])]
    s3.files.rm_file(stray)
    assert mend(backup.path, fleet.url, fleet.catalog).mended == ["a@1", "b@1"]
    assert check_store(replica).findings == []


def test_no_restore_goes_under_a_running_replica(fleet):
    fleet.replica().catalog.roster.write("live", {"position": [0, 0]})
    with pytest.raises(ConflictError, match="a server runs"):
        restore(STORES / "backup-1.zip", fleet.url, fleet.catalog)


def test_no_replica_starts_until_a_restore_has_ended(fleet):
    with pytest.raises(KeyboardInterrupt):
        restore(STORES / "backup-1.zip", fleet.url, fleet.catalog, interrupted)
    with pytest.raises(StartupError, match="is still running or was cut short"):
        fleet.replica()
    restore(STORES / "backup-1.zip", fleet.url, fleet.catalog)
    assert_restores_whole(fleet.replica().catalog)


def test_a_restore_that_is_terminated_leaves_nothing_in_the_temporary_folder(fleet, tmp_path):
    fleet.replica()
    command = [sys.executable, "-m", "adapter_server", "restore", STORES / "backup-1.zip"]
    command += ["--store", fleet.url, "--catalog", fleet.catalog]
    with psycopg.connect(fleet.catalog) as db:
        db.execute("LOCK TABLE copies")
        with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
            wait_until(lambda: list(tmp_path.rglob(WEIGHTS_FILE)))
            process.terminate()
            db.rollback()
            assert process.wait(60)
    assert list(tmp_path.rglob(WEIGHTS_FILE)) == []


def test_a_store_that_was_changed_during_a_restore_stays_open(fleet):
    """A replica is not in the roster while its engine starts."""
    starting = fleet.replica()

    def changed_meanwhile(digests):
        yield from digests
        add(starting, "a", canonical(1))

    with pytest.raises(ConflictError, match="not empty"):
        restore(STORES / "backup-1.zip", fleet.url, fleet.catalog, changed_meanwhile)
    assert list(fleet.replica().catalog.histories()) == ["a"]


def test_a_purge_reaches_the_bucket_the_tables_and_every_replica(fleet, postgres, tmp_path):
    def opened():
        return open_shared_store(fleet.url, fleet.catalog, "m", 5, tmp_path, 2**20)

    def roster_of(manager):
        parts = (manager.follower, manager.residency, manager.transients)
        return Replicas(manager.catalog.roster, *parts, lambda: "running", manager.leaving)

    def in_the_tables(needle):
        with psycopg.connect(fleet.catalog, autocommit=True) as db:
            db.execute("CHECKPOINT")
            own = "SELECT oid FROM pg_database WHERE datname = current_database()"
            (number,) = db.execute(own).fetchone()
        return files_with(needle, postgres.folder / f"data/base/{number}")

    async def use(manager, name):
        await manager.follower.poll()
        with manager.leasing.lease(name) as lease:
            async with lease.running():
                pass

    async def run(first, second):
        async with (
            manager_in_memory(None, folder=first) as (one, _),
            manager_in_memory(None, folder=second) as (other, workers),
            (replicas := roster_of(one)).reporting(),
            roster_of(other).reporting(),
        ):
            await use(other, "zorblax/a"), await use(other, "kept")
            assert other.follower.keyring.caller(secret).tenant_quotas
            purging = Purging(first, one.changes, replicas, one.collector, one.ledger)
            await purging.close("zorblax/")
            assert (await purging.erase("zorblax/")).unfinished == []
            assert (other.registry.names, workers.held) == (["kept"], {kept})
            assert other.follower.keyring.quotas == other.follower.keyring.secrets() == {}

    with opened() as first, opened() as second:
        theirs = digest_of(add(first, "zorblax/a", canonical(1)))
        kept = digest_of(add(first, "kept", canonical(2)))
        secret, _ = first.catalog.keys.create(NewKey(name="zorblax", prefix="zorblax/"), "admin")
        first.catalog.quotas.update("zorblax/", Bounds(max_adapters=3), "admin")
        with opened() as down:
            down.store.verify(theirs)
        fleet.sql("ANALYZE")
        assert in_the_tables(b"zorblax")
        asyncio.run(run(first, second))
    assert in_the_tables(b"zorblax") == in_the_tables(theirs.encode()) == []
    assert [kept in file for file in fleet.weights()] == [True]
    assert files_with(theirs.encode(), tmp_path) == []


@pytest.mark.parametrize("own_folder", [False, True])
def test_a_replica_that_was_down_clears_its_machines_caches(fleet, tmp_path, own_folder):
    def opened():
        return open_shared_store(fleet.url, fleet.catalog, "m", 5, tmp_path, 2**20)

    elsewhere = fleet.replica()
    digest = digest_of(add(elsewhere, "gone/a", canonical(1)))
    with opened() as first, opened() as second:
        (first if own_folder else second).store.verify(digest)
    elsewhere.catalog.erasure.erase("gone/", "admin")
    assert files_with(digest.encode(), tmp_path)

    async def start():
        with opened() as folder:
            async with manager_in_memory(None, folder=folder) as (manager, _):
                await manager.collector.collect()

    asyncio.run(start())
    assert files_with(digest.encode(), tmp_path) == []


def test_a_sweep_does_not_shorten_the_time_that_a_restore_has(fleet):
    replica = fleet.replica()
    with replica.store.put(canonical(1)) as stored:
        replica.put_back(stored.digest, replica.store.path(stored.digest))
        replica.remote.sweep([stored.digest])
    fleet.let_the_grace_time_pass()
    replica.remote.sweep(())
    assert len(fleet.weights()) == 1


def test_a_restore_whose_files_have_gone_meanwhile_fails(fleet):
    def losing(digests):
        yield from digests
        fleet.sql("UPDATE copies SET state = 'doomed'")

    with pytest.raises(OutageError, match="collected meanwhile"):
        restore(STORES / "backup-1.zip", fleet.url, fleet.catalog, losing)


def test_no_rewrite_counts_while_an_old_snapshot_still_sees_the_rows(fleet, monkeypatch):
    catalog = (replica := fleet.replica()).catalog
    add(replica, "gone/a", canonical(1))
    with psycopg.connect(fleet.catalog) as reader, monkeypatch.context() as patch:
        patch.setattr(connections, "_SCRUB_SECONDS", 1)
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        catalog.erasure.erase("gone/", "admin")
        assert not catalog.database.scrub()
    assert catalog.database.scrub()


def test_more_digests_than_a_statement_takes_are_released(fleet):
    with fleet.replica().catalog.database.transaction(long=True) as db:
        copies.release(db, [f"{at:064}" for at in range(70_000)])
        assert not copies.is_referenced(db, f"{1:064}")
