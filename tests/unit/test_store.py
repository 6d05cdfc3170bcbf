"""The store and the catalog under kills, a full disk, and other releases."""

import errno
import json
import os
import resource
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from itertools import count

import pytest
import sqlalchemy
import torch
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.schema import metadata
from adapter_commons.errors import StartupError, StorageError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.store.folder import open_store
from adapter_server.kinds import read_adapter
from tests.support.models import TINY_BASE
from tests.support.server import ROOT


def canonical(value, warnings=()):
    config = {"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM", "num_virtual_tokens": 1}
    tensors = {"prompt_embeddings": torch.tensor([[float(value)] * 128])}
    return CanonicalAdapter(Kind.SOFT_PROMPT, "PROMPT_TUNING", config, tensors, 1, 0, warnings)


def add(folder, name, adapter, origin=Origin.API, fingerprint=None):
    with folder.store.put(adapter) as stored:
        return folder.catalog.add(name, stored, origin, fingerprint)


def served_value(path):
    """What a restart finds under the name `a`, after checking that it leaves no litter."""
    with open_store(path, "m", 5) as folder:
        entries = folder.catalog.changes()[1]
        entry, kept = entries["a"], [v for e in entries.values() if e for v in e.versions]
        for digest in folder.store.digests():
            assert folder.store.collect(digest, folder.catalog.is_referenced)
        assert folder.store.digests() == {version.adapter.digest for version in kept}
        assert list((path / "scratch").iterdir()) == []
        folder.store.verify(entry.current.adapter.digest)
        rows = read_adapter(folder.store.path(entry.current.adapter.digest), TINY_BASE).tensors
        return int(rows["prompt_embeddings"][0, 0])


@pytest.fixture
def old_store(tmp_path):
    with open_store(tmp_path / "old", "m", 5) as folder:
        add(folder, "a", canonical(1))
    return folder.path


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_point_of_an_add_leaves_the_old_state_or_the_new(old_store, tmp_path):
    def add_until(path, fatal_call):
        calls, adapter = count(), canonical(2)
        effects = {"mkdir", "write", "fsync", "replace", "rmdir", "execute", "commit"}

        def die_before_an_effect(_frame, event, function):
            if event == "c_call" and function.__name__ in effects and next(calls) == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)

        with open_store(path, "m", 5) as folder:
            sys.setprofile(die_before_an_effect)
            add(folder, "a", adapter)
            os._exit(0)

    outcomes = []
    for fatal_call in count():
        path = shutil.copytree(old_store, tmp_path / str(fatal_call))
        if not (child := os.fork()):
            try:
                add_until(path, fatal_call)
            finally:
                os._exit(1)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcomes.append(served_value(path))
        if exit_code != -signal.SIGKILL:
            break
    assert exit_code == 0
    assert outcomes == sorted(outcomes)
    assert outcomes.count(1) > 15
    assert outcomes[-2:] == [2, 2]


@pytest.mark.parametrize("failing_sync", range(5))
def test_a_full_disk_under_the_store_keeps_the_old_state(old_store, monkeypatch, failing_sync):
    calls = count()

    def fsync(_descriptor):
        if next(calls) == failing_sync:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with open_store(old_store, "m", 5) as folder:
        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(StorageError, match="No space left"):
            add(folder, "a", canonical(2))
        assert served_value(old_store) == 1
        assert add(folder, "a", canonical(2)).current.number == 2
    assert served_value(old_store) == 2


def test_weights_that_do_not_fit_keep_the_old_state(old_store):
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_store(old_store, "m", 5) as folder, pytest.raises(StorageError, match="make room"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, unlimited[1]))
        try:
            add(folder, "a", canonical(2))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    assert served_value(old_store) == 1


def test_a_full_disk_under_the_catalog_keeps_the_old_state(old_store):
    def forbid_growth(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")

    with open_store(old_store, "m", 5) as folder:
        sqlalchemy.event.listen(folder.catalog.database.engine, "checkout", forbid_growth)
        with pytest.raises(StorageError, match="disk is full"):
            add(folder, "a", canonical(2, warnings=("w" * 50_000,)))
    assert served_value(old_store) == 1


def test_migrations_give_the_declared_schema(old_store):
    with sqlalchemy.create_engine(f"sqlite:///{old_store}/catalog.sqlite").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_store_of_format_1_opens_whole(tmp_path):
    path = shutil.copytree(ROOT / "tests" / "stores" / "format-1", tmp_path / "store")
    with open_store(path, "m", 5) as folder:
        entries = folder.catalog.changes()[1]
        assert entries.keys() == {"a", "flagged", "removed"}
        assert [version.number for version in entries["a"].versions] == [1, 2]
        assert entries["flagged"].owner is Origin.FLAG
        lora = read_adapter(folder.store.path(entries["flagged"].current.adapter.digest), TINY_BASE)
        assert (lora.kind, lora.rank) == (Kind.LORA, 1)
        assert add(folder, "removed", canonical(1)).current.number == 2
    assert served_value(path) == 1


def test_a_store_with_catalog_003_opens_whole(tmp_path):
    path = shutil.copytree(ROOT / "tests" / "stores" / "format-1-catalog-003", tmp_path / "store")
    with open_store(path, "m", 5) as folder:
        folder.catalog.remove("flagged", Origin.API)
        pair = folder.catalog.changes()[1]["pair"]
        assert pair.current.adapter.made_from == "flagged@1+a@1"
        for digest in pair.digests:
            folder.store.collect(digest, folder.catalog.is_referenced)
            folder.store.verify(digest)


def test_a_store_that_must_not_be_used_is_refused(old_store, tmp_path):
    def refusal(path, model="m"):
        with pytest.raises(StartupError) as error, open_store(path, model, 5):
            pass
        return str(error.value)

    assert "neither empty nor a store" in refusal(tmp_path)
    assert "holds adapters for 'm', not 'other'" in refusal(old_store, "other")
    with closing(sqlite3.connect(old_store / "catalog.sqlite")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '999'")
    assert "newer release" in refusal(old_store)
    (old_store / "catalog.sqlite").write_bytes(b"")
    assert "restore a backup" in refusal(old_store)
    (old_store / "store.json").write_text(json.dumps({"format": 2, "base_model": "m"}))
    assert "store format 2" in refusal(old_store)


def test_default_stores_are_apart_per_model_and_never_shared_by_accident(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with open_store(None, "one/m", 5) as first, open_store(None, "two/m", 5) as second:
        assert first.path.parent == second.path.parent == tmp_path / "adapter-server"
        assert first.path != second.path
        with pytest.raises(StartupError, match="--store"), open_store(None, "one/m", 5):
            pass
        with open_store(first.path, "one/m", 5) as replica:
            assert (first.alone, replica.alone) == (True, False)


def test_a_flag_yields_to_the_api_until_its_content_changes(tmp_path):
    with open_store(tmp_path, "m", 5) as folder:
        add(folder, "a", canonical(1), Origin.FLAG, "one")
        add(folder, "a", canonical(2))
        assert add(folder, "a", canonical(1), Origin.FLAG, "one").current.number == 2
        # A later release may make other canonical bytes from the same files.
        assert add(folder, "a", canonical(9), Origin.FLAG, "one").current.number == 2
        assert add(folder, "a", canonical(3), Origin.FLAG, "three").current.number == 3
        folder.catalog.remove("a", Origin.FLAG)
        assert served_value(tmp_path) == 3
        folder.catalog.remove("a", Origin.API)
        assert add(folder, "a", canonical(3), Origin.FLAG, "three").current.number == 4
        folder.catalog.remove("a", Origin.FLAG)
        assert folder.catalog.changes()[1] == {"a": None}
