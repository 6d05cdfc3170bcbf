"""The backup's file, and restoring and checking a local store."""

import random
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from zipfile import ZipFile

import pytest

from adapter_commons.catalog import snapshots
from adapter_commons.catalog.records import Origin
from adapter_commons.errors import (
    ConflictError,
    OutageError,
    RequestError,
    StartupError,
    StorageError,
)
from adapter_commons.identity.keys import NewKey
from adapter_commons.store.folder import open_store
from adapter_commons.upkeep import backing_up, checking, restoring
from adapter_commons.upkeep.backing_up import backup_chunks
from adapter_commons.upkeep.backup_file import save_backup
from adapter_commons.upkeep.checking import check_store
from adapter_commons.upkeep.opening import open_anywhere
from adapter_commons.upkeep.restoring import restore
from tests.stores.contents import contents
from tests.support.server import wait_until
from tests.support.upkeep import flip
from tests.unit.test_store import add, canonical
from tests.unit.test_upgrades import STORES, copy_of, known_to, written_by


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "SETTLING_SECONDS", 0)
    with open_store(tmp_path / "store", "m", 5) as folder:
        for value in range(3):
            add(folder, "a", canonical(value))
        yield folder


@pytest.fixture
def backup(folder, tmp_path):
    save_backup(backup_chunks(folder), file := tmp_path / "backup.zip")
    return file


def without_counters(found):
    """What a restore leaves as it was."""
    if isinstance(found, dict):
        kept = (key for key in found if key not in ("last_version", "edition"))
        return {key: without_counters(found[key]) for key in kept}
    return found


def assert_restores_whole(catalog):
    """From `backup-1.zip`, which is a backup of the store of revision 014."""
    written = written_by("014")
    found = contents(catalog)
    found = {key: known_to(written[key], found[key]) for key in written}
    assert without_counters(found) == without_counters(written)


@pytest.mark.parametrize("is_new", [False, True])
def test_the_backup_of_a_release_restores_whole(tmp_path, is_new):
    file = STORES / "backup-1.zip"
    if is_new:
        with open_store(copy_of("014", tmp_path), "m", 5) as old:
            save_backup(backup_chunks(old), file := tmp_path / "new.zip")
    done = restore(file, tmp_path / "restored", None)
    assert ([key.name for key in done.keys], done.lacking) == (["k"], [])
    with open_store(tmp_path / "restored", "m", 5) as folder:
        assert_restores_whole(folder.catalog)
        assert check_store(folder).findings == []


def test_any_cut_and_any_changed_bit_is_noticed_before_a_store_is_made(backup, tmp_path):
    whole, numbers = backup.read_bytes(), random.Random(0)
    places = [0, 10, len(whole) - 70, len(whole) - 1, *numbers.sample(range(len(whole)), 50)]
    for at in places:
        for spoil in (lambda at: backup.write_bytes(whole[:at]), lambda at: flip(backup, at)):
            backup.write_bytes(whole)
            spoil(at)
            with pytest.raises(RequestError, match="cut off or damaged"):
                restore(backup, tmp_path / "new", None)
    assert not (tmp_path / "new").exists()


def test_a_backup_that_breaks_off_or_fails_leaves_no_file(folder, tmp_path, monkeypatch):
    (target := tmp_path / "backups").mkdir()
    with pytest.raises(StorageError, match="cut off"):
        save_backup(list(backup_chunks(folder))[:-1], target)

    def down(*_):
        raise OutageError.of("the catalog's database")

    monkeypatch.setattr(snapshots, "take", down)
    with pytest.raises(StorageError, match="has failed: the catalog's database is unavailable"):
        save_backup(backup_chunks(folder), target)
    assert list(target.iterdir()) == []


def test_it_replaces_no_file_and_no_store(folder, backup, tmp_path):
    with pytest.raises(RequestError, match="exists"):
        save_backup(backup_chunks(folder), backup)
    with pytest.raises(ConflictError, match="not empty"):
        restore(backup, folder.path, None)
    with open_store(tmp_path / "empty", "m", 5), pytest.raises(ConflictError, match="a server"):
        restore(backup, tmp_path / "empty", None)
    assert backup.stat().st_mode & 0o077 == 0


def test_files_that_go_just_before_they_are_held_make_it_take_a_later_moment(
    folder, tmp_path, monkeypatch
):
    take, fleeting = snapshots.take, []

    def take_while_one_goes(source, target, hold):
        if not fleeting:
            fleeting.append(add(folder, "fleeting", canonical(9)).current.adapter.digest)

        def remove_and_hold(uses):
            if fleeting[0] in uses:
                folder.catalog.remove("fleeting", Origin.API)
                assert folder.delete(fleeting) == []
            return hold(uses)

        return take(source, target, remove_and_hold)

    monkeypatch.setattr(snapshots, "take", take_while_one_goes)
    backup = save_backup(backup_chunks(folder), tmp_path / "b.zip")
    assert (backup.adapters, backup.lacking) == (1, [])
    assert len(ZipFile(backup.path).namelist()) == 2 * 3 + 2


def interrupted(digests):
    yield digests[0]
    raise KeyboardInterrupt


def test_a_restore_that_is_cut_short_leaves_no_store_to_open_and_can_be_repeated(backup, tmp_path):
    """It has none of the backup's keys, and would give out the backup's version numbers again."""
    new = tmp_path / "new"
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            restore(backup, new, None, interrupted)
        for opening in (open_store(new, "m", 5), open_anywhere(new, None)):
            with pytest.raises(StartupError, match="was cut short"), opening:
                pass
    assert restore(backup, new, None).versions == 3
    with open_store(new, "m", 5) as whole:
        assert [event.action for event in whole.catalog.events.read()].count("restore") == 1


def test_a_newer_catalog_in_a_backup_is_named_as_the_cause(folder, tmp_path, monkeypatch):
    take = snapshots.take

    def take_as_a_newer_release(source, target, hold):
        taken = take(source, target, hold)
        with target.transaction() as db:
            db.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
        return taken

    monkeypatch.setattr(snapshots, "take", take_as_a_newer_release)
    backup = save_backup(backup_chunks(folder), tmp_path / "b.zip")
    with pytest.raises(RequestError, match=r"the backup cannot be restored.* newer release"):
        restore(backup.path, tmp_path / "new", None)


def test_a_backup_that_is_terminated_leaves_no_file(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as stalling:
        url = f"http://127.0.0.1:{stalling.getsockname()[1]}"
        command = [sys.executable, "-m", "adapter_server", "backup", tmp_path, "--url", url]
        stalling.settimeout(60)
        with subprocess.Popen(command) as process, stalling.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nPK")
            wait_until(lambda: list(tmp_path.iterdir()))
            process.terminate()
            assert process.wait(60)
    assert list(tmp_path.iterdir()) == []


def test_no_restore_gives_out_a_number_or_an_etag_again(folder, backup, tmp_path, monkeypatch):
    given, now = [], snapshots.time.time()

    def add_to(store):
        entries = [add(store, name, canonical(len(given) + 9)) for name in ("a", "later/b")]
        given.extend((e.name, what) for e in entries for what in (e.current.number, e.etag))
        given.append(store.catalog.events.read()[-1].id)

    add_to(folder)
    for at in range(1, 3):
        monkeypatch.setattr(snapshots.time, "time", lambda at=at: now + 10 * at)
        first = restore(backup, tmp_path / str(at), None).next_version
        with open_store(tmp_path / str(at), "m", 5) as restored:
            add_to(restored), add_to(restored)
            assert restored.catalog.histories()["a"].entry.version(first)
    assert len(set(given)) == len(given)


def test_a_restore_names_the_keys_that_work_in_it(folder, tmp_path):
    keys = folder.catalog.keys
    for name in ("revoked", "rotated", "plain"):
        keys.create(NewKey(name=name, prefix="a/"), "admin")
    keys.revoke("revoked", "admin"), keys.rotate("rotated", 60, "admin")
    backup = save_backup(backup_chunks(folder), tmp_path)
    found = restore(backup.path, tmp_path / "new", None).keys
    assert sorted((key.name, bool(key.rotated_at)) for key in found) == [
        ("plain", False),
        ("rotated", False),
        ("rotated", True),
    ]


def test_the_check_goes_on_from_page_to_page_and_knows_what_is_in_use(folder, backup):
    first, second, third = sorted(folder.store.digests())
    (folder.store.path(first) / "adapter_config.json").unlink()
    (folder.store.path(second) / "packed-form-00000000").write_bytes(b"no checksum")
    (folder.store.path(third) / "notes.txt").touch()
    with folder.store.put(canonical(7)):
        pages = [check_store(folder, seconds=0)]
        while pages[-1].next:
            pages.append(check_store(folder, pages[-1].next, 0))
    assert [page.checked for page in pages] == [1, 1, 1, 0]
    assert [(each.kind, each.path) for page in pages for each in page.findings] == [
        ("missing", f"adapters/{first}"),
        ("damaged", f"adapters/{second}/packed-form-00000000"),
        ("orphaned", f"adapters/{third}/notes.txt"),
    ]
    shutil.rmtree(folder.store.path(add(folder, "b", canonical(7)).current.adapter.digest))
    mending = restoring.mend(backup, folder.path, None)
    assert (len(mending.mended), mending.unmended) == (1, ["b@1"])


def test_a_damaged_catalog_is_a_finding(tmp_path):
    with open_store(tmp_path, "m", 5) as folder:
        add(folder, "findable", canonical(1))
    file = tmp_path / "catalog.sqlite"
    flip(file, file.read_bytes().rindex(b"findable"))
    with open_store(tmp_path, "m", 5) as folder:
        assert [each.path for each in check_store(folder).findings] == ["catalog.sqlite"]


def test_bytes_flow_while_a_large_catalog_is_copied(folder, tmp_path, monkeypatch):
    take, may_go_on, chunks = snapshots.take, threading.Event(), []
    monkeypatch.setattr(backing_up, "_SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(snapshots, "take", lambda *given: may_go_on.wait(10) and take(*given))
    for chunk in backup_chunks(folder):
        chunks.append(chunk)
        if len(list(filter(None, chunks))) > 20:
            may_go_on.set()
    assert may_go_on.is_set() and save_backup(chunks, tmp_path).versions == 3


def test_a_server_that_starts_during_a_restore_waits_for_its_end(backup, tmp_path):
    def start():
        with open_store(tmp_path / "new", "m", 5) as folder:
            return list(folder.catalog.histories())

    def with_a_start(digests):
        started.append(pool.submit(start))
        assert not wait(started, 0.5).done
        return digests

    with ThreadPoolExecutor() as pool:
        started = []
        restore(backup, tmp_path / "new", None, with_a_start)
    assert started[0].result() == ["a"]


def test_a_folder_gets_dated_backups_and_stands_for_its_newest(folder, tmp_path):
    older = Path(save_backup(backup_chunks(folder), f"{tmp_path}/daily/").path)
    older.rename(older.with_name("backup-20200101-000000.zip"))
    add(folder, "b", canonical(1))
    save_backup(backup_chunks(folder), tmp_path / "daily")
    assert restore(tmp_path / "daily", tmp_path / "new", None).adapters == 2
