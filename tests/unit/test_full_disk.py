"""What must work on a full disk, and what SQLite's readers may wait for."""

import asyncio
import sqlite3
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import torch

from adapter_commons.admission.limits import Room
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.totals import UsageQuery
from adapter_commons.errors import StorageError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.callers import ADMIN, Caller
from adapter_commons.identity.keys import NewKey
from adapter_commons.store.folder import open_store
from adapter_server.startup.declared import declared_adapters
from adapter_server.startup.entries import NamedSource
from adapter_server.startup.preflight import measure
from tests.support.admin_app import files_of
from tests.support.full_disk import small_disk
from tests.support.memory_workers import manager_in_memory
from tests.support.models import TINY_BASE
from tests.unit.test_store import add, canonical


@pytest.fixture
def disk(tmp_path, monkeypatch):
    with small_disk(tmp_path / "disk", monkeypatch) as disk:
        yield disk


def test_keys_are_revoked_and_adapters_removed_while_something_keeps_the_disk_full(disk):
    names = [f"n{at}" for at in range(40)]
    with ExitStack() as stack:
        folder = stack.enter_context(open_store(disk.path / "store", "m", 5))
        for name in names:
            folder.catalog.keys.create(NewKey(name=name, prefix="a/"), "admin")
            stored = add(folder, name, canonical(1)).current.adapter
        stack.close()
        if disk.is_real:
            disk.fill()
        catalog = stack.enter_context(open_store(disk.path / "store", "m", 5)).catalog
        catalog.starts.record("weights")
        for name in names:
            disk.fill()
            catalog.keys.revoke(name, "admin")
            catalog.remove(name, Origin.API)
            with pytest.raises(StorageError):
                catalog.add("new", stored, Origin.API)
        disk.empty()
        catalog.add("new", stored, Origin.API)
    with open_store(disk.path / "store", "m", 5) as folder:
        assert all(key.revoked_at for key in folder.catalog.keys.changes()[1].values())
        assert [name for name, entry in folder.catalog.changes()[1].items() if entry] == ["new"]


def test_usage_is_read_whole_from_a_full_disk_and_written_once_there_is_room(disk):
    async def run():
        async with manager_in_memory(disk.path / "store") as (manager, _):
            _, key = manager.catalog.keys.create(NewKey(name="k", prefix="a/"), "admin")
            tenant = Caller("k", key)

            async def counts(caller):
                rows = await manager.reports.usage(UsageQuery(caller), 0, 9)
                return [(row.model, row.requests, row.prompt_tokens) for row in rows]

            manager.ledger.add(tenant, "a/x", 1, 10, 0)
            await manager.ledger.write()
            disk.fill()
            manager.ledger.add(tenant, "a/x", 1, 5, 0), manager.ledger.add(ADMIN, "b", 1, 7, 0)
            with pytest.raises(StorageError):
                await manager.ledger.write()
            for change in (lambda: None, disk.empty):
                change()
                assert await counts(tenant) == [("a/x", 2, 15)]
                assert await counts(ADMIN) == [("b", 1, 7), ("a/x", 2, 15)]
            await manager.ledger.write()
            assert len(manager.catalog.totals.rows()) == 2

    asyncio.run(run())


def test_an_export_that_does_not_fit_is_refused_for_the_disk(disk):
    tokens = 1800
    small = canonical(1)
    large = replace(
        small,
        config=small.config | {"num_virtual_tokens": tokens},
        tensors={"prompt_embeddings": torch.ones(tokens, 128)},
        virtual_tokens=tokens,
    )
    base, rooms = replace(TINY_BASE, max_model_len=4096), {Kind.SOFT_PROMPT: Room(1, tokens, 2, 1)}

    async def run():
        async with manager_in_memory(disk.path / "store", base, rooms=rooms) as (manager, _):
            await manager.changes.add_made("a", lambda: large)
            # The export's small files fit into this, and its weights do not.
            (spare := disk.path / "spare").write_bytes(bytes(2**15))
            disk.fill()
            spare.unlink()
            with pytest.raises(StorageError, match="make room"):
                await manager.exporter.export("a", disk.path / "export", None, ADMIN)

    asyncio.run(run())


def test_a_long_read_holds_up_no_write_and_a_write_no_read(tmp_path):
    with open_store(tmp_path, "m", 5) as folder:
        add(folder, "a", canonical(1))
        with closing(sqlite3.connect(tmp_path / "catalog.sqlite", isolation_level=None)) as other:
            other.execute("BEGIN")
            assert other.execute("SELECT count(*) FROM names").fetchall() == [(1,)]
            add(folder, "b", canonical(2))
            other.execute("COMMIT")
            other.execute("BEGIN EXCLUSIVE")
            other.execute("DELETE FROM adapter_versions")
            assert all(folder.catalog.changes()[1].values())
        with folder.catalog.database.transaction() as db:
            assert db.exec_driver_sql("PRAGMA synchronous").scalar() == 3


def test_a_flags_unchanged_adapter_needs_no_room_at_a_restart(disk, tmp_path):
    args = Namespace(prompt_adapters=[NamedSource("a", str(tmp_path))], lora_modules=[], watch=None)

    async def start(value, *, is_full):
        for name, content in files_of(canonical(value)).items():
            (tmp_path / name).write_bytes(content)
        given = measure(args.prompt_adapters, TINY_BASE, tmp_path, 2**20)
        async with manager_in_memory(disk.path / "store") as (manager, _):
            if is_full:
                disk.fill()
            try:
                async with declared_adapters(manager.changes, {}, given, args, ()):
                    return manager.registry.entries["a"].current.number
            finally:
                if is_full:
                    disk.empty()

    assert [asyncio.run(start(1, is_full=is_full)) for is_full in (False, True)] == [1, 1]
    # The old weights never stand in for new ones.
    with pytest.raises(StorageError):
        asyncio.run(start(2, is_full=True))
