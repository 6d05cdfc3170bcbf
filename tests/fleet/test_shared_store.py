"""The shared store without an engine: replicas here are openings of one catalog and bucket."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import Author
from adapter_commons.catalog.schema import metadata
from adapter_commons.errors import (
    AdapterError,
    NotFoundError,
    OutageError,
    StaleError,
    StartupError,
    TooLargeError,
    UnavailableError,
)
from adapter_commons.identity.adapter import Selection
from adapter_commons.identity.callers import ADMIN
from adapter_commons.sources.bucket import Bucket
from adapter_commons.sources.downloads import fetch
from adapter_commons.sources.peft_layout import WEIGHTS_FILE, hash_files
from adapter_commons.sources.source import parse_source
from adapter_server.catalog_copy.follower import Follower
from adapter_server.catalog_copy.registry import Registry
from tests.support.fleet import digest_of
from tests.support.memory_workers import manager_in_memory
from tests.support.server import ROOT, wait_until
from tests.unit.test_manager import use
from tests.unit.test_other_weights import assert_each_server_converts_its_flags, trained
from tests.unit.test_releases import Name
from tests.unit.test_store import add, canonical
from tests.unit.test_tenants import assert_racing_adds_stay_within_the_quota
from tests.unit.test_verdicts import assert_one_proves_and_none_is_stuck

pytestmark = pytest.mark.slow
_LOCKS = """
SELECT 1 FROM pg_locks JOIN pg_database ON database = oid
WHERE locktype = 'advisory' AND datname = current_database()
"""


def test_replicas_that_start_and_write_together_get_one_order(fleet):
    with ThreadPoolExecutor(4) as pool:
        replicas = list(pool.map(lambda _: fleet.replica(keep=99), range(4)))
        racing = pool.map(lambda at: add(replicas[at % 4], "a", canonical(at)), range(24))
        acknowledged = {entry.current.number: digest_of(entry) for entry in racing}
    assert sorted(acknowledged) == list(range(1, 25))
    assert len({replica.path for replica in replicas}) == 4
    for replica in replicas:
        revision, entries = replica.catalog.changes()
        assert (revision, entries["a"].current.number) == (24, 24)
        assert {v.number: v.adapter.digest for v in entries["a"].versions} == acknowledged
        replica.store.verify(acknowledged[7])
    with replicas[0].catalog.database.engine.connect() as db:
        assert compare_metadata(MigrationContext.configure(db), metadata) == []
    with pytest.raises(NotFoundError):
        replicas[0].catalog.remove("a\0", Origin.API)


def test_one_replica_proves_while_the_others_wait(fleet):
    catalogs = [fleet.replica().catalog for _ in range(3)]
    assert_one_proves_and_none_is_stuck(catalogs, fleet.catalog)

    def is_free():
        with catalogs[1].database.engine.connect() as db:
            return not db.exec_driver_sql(_LOCKS).all()

    # The database takes the lock from a holder that is too slow, whose verdict still counts.
    with catalogs[0].verdicts.proving("slow", patience_seconds=2):
        wait_until(is_free)
        with catalogs[1].verdicts.proving("slow", pytest.fail):
            catalogs[0].verdicts.write("slow", "late")
    assert catalogs[0].verdicts.read("slow") == "late"


def test_the_cache_is_bounded_and_checked_by_digest(fleet, s3):
    writer = fleet.replica()
    entries = [add(writer, f"a{at}", canonical(at)) for at in range(5)]
    digests = list(map(digest_of, entries))
    store = fleet.replica(cache_bytes=2 * entries[0].current.adapter.size_bytes).store
    with store.hold(digests[0]):
        for digest in digests:
            store.verify(digest)
            assert len(store.digests()) <= 2
        assert store.digests() == {digests[0], digests[4]}

    (store.path(digests[4]) / WEIGHTS_FILE).write_bytes(b"rot")
    store.verify(digests[4])
    assert hash_files(store.path(digests[4])) == digests[4]

    s3.files.pipe_file(next(file for file in fleet.weights() if digests[1] in file), b"rot")
    with pytest.raises(UnavailableError, match="add it again"):
        store.verify(digests[1])
    assert not store.is_here(digests[1])
    add(writer, "a1", canonical(1))
    store.verify(digests[1])


def test_an_entry_that_is_wanted_while_it_is_evicted_stays_or_is_downloaded_again(
    fleet, monkeypatch
):
    digest = digest_of(add(fleet.replica(), "a", canonical(1)))
    store = fleet.replica(cache_bytes=0).store

    def trim_with_a_request_before(owner, step):
        """The request arrives once the entry has been chosen, right before that step."""

        def interrupted(*arguments, **options):
            patch.undo()
            request.enter_context(store.hold(digest))
            was_here.append(store.is_here(digest))
            store.verify(digest)
            return getattr(owner, step)(*arguments, **options)

        store.verify(digest)
        with ExitStack() as request, monkeypatch.context() as patch:
            patch.setattr(owner, step, interrupted)
            store.trim()
            assert hash_files(store.path(digest)) == digest
        store.trim()
        assert (store.digests(), store.is_here(digest)) == (set(), False)

    was_here = []
    trim_with_a_request_before(store, "_evict")
    trim_with_a_request_before(shutil, "rmtree")
    assert was_here == [True, False]


def test_a_load_gets_whole_files_however_the_cache_evicts(fleet, monkeypatch):
    writer, replica = fleet.replica(), fleet.replica(cache_bytes=0)
    digests = {f"a{at}": digest_of(add(writer, f"a{at}", canonical(at))) for at in range(4)}
    store, read = replica.store, []

    async def run():
        async with manager_in_memory(None, folder=replica) as (manager, workers):
            check, load = manager.residency.verifier.verify, workers.load

            async def check_and_evict(adapter):
                await check(adapter)
                store.trim()

            async def evict_and_load(adapter, packed):
                store.trim()
                read.append(hash_files(store.path(adapter.digest)))
                await load(adapter, packed)

            monkeypatch.setattr(manager.residency.verifier, "verify", check_and_evict)
            monkeypatch.setattr(workers, "load", evict_and_load)
            # A request holds its files throughout. A load without one holds them step by step.
            for name in ("a0", "a1"):
                assert await use(manager, name) == digests[name]
            for name in ("a2", "a3"):
                await manager.residency.warm(manager.registry.version(name).adapter)

    asyncio.run(run())
    assert read == list(digests.values())
    store.trim()
    assert store.digests() == set()


def test_collection_spares_what_has_a_version_or_is_held_at_any_replica(fleet):
    ours, theirs = fleet.replica(keep=1), fleet.replica()

    def collect():
        fleet.let_the_grace_time_pass()
        theirs.remote.sweep(theirs.store.held(), may_delete=False)
        ours.remote.sweep(())
        return len(fleet.weights())

    first = digest_of(add(ours, "a", canonical(1)))
    add(ours, "twin", canonical(1))
    part = add(ours, "part", canonical(2)).current.adapter
    ours.catalog.add("pair", Selection(prompt=part).as_one(), Origin.API)
    ours.catalog.remove("part", Origin.API)
    add(ours, "a", canonical(3))
    assert collect() == 3
    with theirs.store.hold(first):
        ours.catalog.remove("twin", Origin.API)
        assert [collect(), collect()] == [3, 3]
        theirs.store.verify(first)
    ours.remote.sweep(())
    assert len(fleet.weights()) == 3
    assert collect() == 2
    ours.catalog.remove("pair", Origin.API)
    assert collect() == 1


def test_an_open_replica_collects_by_itself(fleet, monkeypatch):
    monkeypatch.setattr("adapter_commons.shared.remote._SWEEP_SECONDS", 0.5)
    monkeypatch.setattr("adapter_commons.shared.remote.GRACE_SECONDS", 0)
    replica = fleet.replica()
    kept = digest_of(add(replica, "kept", canonical(1)))
    add(replica, "gone", canonical(2))
    replica.catalog.remove("gone", Origin.API)
    fleet.let_the_grace_time_pass()
    wait_until(lambda: [kept in file for file in fleet.weights()] == [True])


def test_an_add_and_a_collection_that_race_never_leave_a_version_without_files(fleet):
    slow, other = fleet.replica(), fleet.replica()
    with slow.store.put(canonical(1)) as stored:
        fleet.let_the_grace_time_pass()
        (doomed,) = other.remote._copies.sweep((), may_doom=True)
        with pytest.raises(OutageError, match="try again"):
            slow.catalog.add("a", stored, Origin.API)
    assert slow.catalog.changes() == (0, {})
    add(slow, "a", canonical(1))
    # The collector was held up, and deletes only now.
    other.remote._delete(doomed)
    other.store.verify(stored.digest)
    assert len(fleet.weights()) == 1


def test_a_replica_follows_a_catalog_that_was_restored_from_a_backup(fleet):
    replica, registry = fleet.replica(), Registry([])

    async def follow():
        follower = Follower(replica.catalog, registry, registry.apply)
        add(replica, "old", canonical(1))
        add(replica, "lost", canonical(2))
        await follower.sync()
        fleet.sql("DELETE FROM adapter_versions WHERE name = 'lost'")
        fleet.sql("DELETE FROM names WHERE name = 'lost'")
        await follower.sync()
        add(replica, "new", canonical(3))
        await follower.sync()

    asyncio.run(follow())
    assert registry.names == ["new", "old"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_replicas_with_different_weights_each_convert_their_flags(fleet, tmp_path):
    replicas = [fleet.replica(cache_bytes=2**24) for _ in range(2)]
    asyncio.run(assert_each_server_converts_its_flags(trained(tmp_path), None, replicas))


def test_replicas_that_race_stay_within_a_quota_and_one_etag_wins(fleet):
    replicas = [fleet.replica(), fleet.replica()]
    assert_racing_adds_stay_within_the_quota(replicas)
    author = Author(ADMIN, [Name(replicas[0]).add(1).etag])
    with ThreadPoolExecutor(4) as pool:
        adds = [pool.submit(Name(replicas[at % 2]).add, at, author) for at in range(2, 8)]
    assert [type(add.exception()) for add in adds if add.exception()] == [StaleError] * 5
    assert {event.name[:2] for event in replicas[1].catalog.events.read(prefix="q/")} == {"q/"}
    assert replicas[1].catalog.events.read(prefix="Q/") == []


def test_what_does_not_belong_together_is_refused(fleet, postgres, s3):
    def refusal(**changes):
        with pytest.raises(StartupError) as error:
            fleet.replica(**changes)
        assert "hunter2" not in str(error.value)
        return str(error.value)

    assert "cannot be opened (Access Denied" in refusal(url="s3://no-such-bucket/a")
    s3.files.pipe_file(f"{(taken := s3.new_prefix())}/notes.txt", b"mine")
    assert "neither empty nor a store" in refusal(url=taken)
    s3.files.put(str(ROOT / "tests/stores/format-1/store.json"), f"{taken}/store.json")
    assert "move-store" in refusal(url=taken)
    fleet.replica()
    assert "holds adapters for 'm', not 'other'" in refusal(model="other")
    assert "give the --store that has them" in refusal(url=s3.new_prefix())
    assert "belongs to another catalog" in refusal(catalog=postgres.new_database())
    assert "does not exist" in refusal(catalog=f"{fleet.catalog}x")
    assert "no valid URL" in refusal(catalog="postgresql://me:hunter2@x@127.0.0.1:port/a")
    fleet.sql("UPDATE alembic_version SET version_num = '999'")
    assert "newer release" in refusal()


@pytest.mark.parametrize("is_tried_elsewhere", [False, True])
def test_a_first_start_that_is_cut_short_behind_the_marker_can_be_repeated(
    fleet, s3, monkeypatch, is_tried_elsewhere
):
    def write_and_die(*arguments, write=Bucket.write):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Bucket, "write", write_and_die)
        fleet.replica()
    other = s3.new_prefix()
    chosen, wrong = (other, fleet.url) if is_tried_elsewhere else (fleet.url, other)
    add(fleet.replica(url=chosen), "a", canonical(1))
    assert list(fleet.replica(url=chosen).catalog.histories()) == ["a"]
    with pytest.raises(StartupError, match=r"another catalog|files are not at"):
        fleet.replica(url=wrong)


def test_a_bucket_is_a_source(s3, folders, tmp_path):
    def download(url, limit=2**20, **where):
        scratch = tmp_path / str(len(list(tmp_path.iterdir())))
        return hash_files(fetch(parse_source(url, **where), scratch, limit)[0])

    runs = s3.new_prefix()
    s3.files.put(str(folders["qv"]), f"{runs}/one run/checkpoint-[1]", recursive=True)
    s3.files.pipe_file(f"{runs}/one run/checkpoint-[1]/optimizer.pt", b"0" * 2**21)
    s3.files.pipe_file(f"{runs}/one run/logs/a.txt", b"0")
    expected = hash_files(folders["qv"])
    assert download(f"{runs}/one run/checkpoint-[1]/") == download(f"{runs}/one run") == expected
    s3.files.put(str(folders["short"]), f"{runs}/one run/other", recursive=True)
    assert download(f"{runs}/one run", subfolder="other") == hash_files(folders["short"])
    with pytest.raises(AdapterError, match="several adapters"):
        download(f"{runs}/one run")
    for missing in (f"{runs}/one", f"{runs}/one run/logs/a.txt", "s3://no-such-bucket"):
        with pytest.raises(AdapterError, match="has no adapter_config"):
            download(missing)
    with pytest.raises(TooLargeError):
        download(f"{runs}/one run/other", limit=100)
