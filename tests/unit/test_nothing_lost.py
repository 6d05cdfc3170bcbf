"""Nothing stored goes unless a request says so, and each change names what it deleted."""

import asyncio
import json
import logging
from functools import partial

import pytest
from safetensors.torch import save_file

from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import AT_ONCE, Arrival, Update
from adapter_commons.errors import ConflictError, NotFoundError, RequestError
from adapter_commons.store.folder import open_store
from adapter_server.client import tables
from adapter_server.releases import collector
from adapter_server.releases.changes import Adding
from tests.support.memory_workers import manager_in_memory
from tests.unit.test_releases import Name
from tests.unit.test_store import canonical

STAGED = Arrival(activate=False)


@pytest.fixture
def name(tmp_path):
    with open_store(tmp_path, "m", 3) as folder:
        yield Name(folder)


async def add(manager, value, arrival=AT_ONCE, name="a", author=None):
    adding = Adding(author, arrival)
    return await manager.changes.add_made(name, partial(canonical, value), adding=adding)


def numbers(entry):
    return [version.number for version in entry.versions]


@pytest.mark.parametrize("arrival", [AT_ONCE, STAGED])
def test_an_unloaded_name_returns_with_its_history_after_a_restart(tmp_path, monkeypatch, arrival):
    monkeypatch.setattr(collector, "_GRACE_SECONDS", 0)

    async def run():
        async with manager_in_memory(tmp_path, keep=5) as (manager, _):
            await add(manager, 1, arrival), await add(manager, 2, arrival)
            with pytest.raises(RequestError, match="whole name"):
                await manager.changes.unload("a@1")
            await manager.changes.unload("a")
            await manager.collector.collect()
        async with manager_in_memory(tmp_path, keep=5) as (manager, _):
            await manager.collector.collect()
            for model in ("a", "a@1"):
                with pytest.raises(NotFoundError, match="no model is named"):
                    manager.registry.resolve(model)
            with pytest.raises(NotFoundError):
                await manager.changes.unload("a")
            assert len(manager.catalog.survey().sizes) == 1
            entry = await add(manager, 3)
            assert numbers(entry) == [1, 2, 3]
            for digest in entry.digests:
                manager.store.verify(digest)

    asyncio.run(run())


def test_the_files_that_a_returning_name_pushes_out_are_freed(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "_GRACE_SECONDS", 0)

    async def run():
        async with manager_in_memory(tmp_path, keep=1) as (manager, _):
            await add(manager, 1), await manager.changes.unload("a")
            await manager.collector.collect()
            entry = await add(manager, 2)
            await manager.collector.collect()
            assert manager.store.digests() == set(entry.digests)

    asyncio.run(run())


def test_a_staged_version_outlasts_later_adds(name):
    name.add(1), name.add(2, activate=False)
    for value in range(3, 9):
        name.add(value)
    assert name.kept == [2, 6, 7, 8]


def test_staging_is_bounded_by_a_refusal(name):
    for value in (1, 2, 3, 3):
        name.add(value, activate=False)
    with pytest.raises(ConflictError, match=r"staged versions \[1, 2, 3\].*'a@1'"):
        name.add(4, activate=False)
    name.catalog.retire("a", "2"), name.add(4, activate=False)
    assert name.kept == [1, 3, 4]


def test_replies_and_the_log_name_what_was_dropped(tmp_path, caplog, capsys):
    (source := tmp_path / "source").mkdir()
    (source / "adapter_config.json").write_text(json.dumps(canonical(4).config))
    save_file(canonical(4).tensors, source / "adapter_model.safetensors")

    async def run():
        async with manager_in_memory(tmp_path / "store") as (manager, _):
            added = [
                manager.descriptions.added(await add(manager, n), AT_ONCE) for n in (1, 2, 3, 3)
            ]
            assert [info.dropped_versions for info in added] == [[], [], [1], []]
            tables.show_current(added[2])
            await manager.changes.add("a", source, Origin.FLAG)
            assert list(map(str, await manager.changes.remove("a"))) == ["a@3", "a@4"]

    with caplog.at_level(logging.INFO):
        asyncio.run(run())
    assert "Dropped a@1" in capsys.readouterr().out
    assert "Deleted a@2 (pushed out by --keep-versions)" in caplog.text


@pytest.mark.parametrize(("traffic", "good"), [({3: 90, 4: 10}, 3), (None, 2)])
def test_a_repeated_rollback_changes_nothing(tmp_path, traffic, good):
    async def current_after_a_rollback(manager, number=None):
        await manager.changes.rollback("a", number)
        return manager.registry.version("a").number

    async def run():
        async with manager_in_memory(tmp_path, keep=5) as (manager, _):
            for value in (1, 2, 3):
                await add(manager, value)
            await add(manager, 4, STAGED)
            await manager.changes.update("a", Update(traffic=traffic))
            assert await current_after_a_rollback(manager) == good
            await manager.changes.update("a", Update(labels={"why": "worse"}))
        async with manager_in_memory(tmp_path, keep=5) as (manager, _):
            assert await current_after_a_rollback(manager) == good
            assert await current_after_a_rollback(manager, 1) == 1
            await manager.changes.update("a", Update(current=4))
            assert await current_after_a_rollback(manager) == 1

    asyncio.run(run())


def test_all_the_traffic_for_one_version_is_no_split(name):
    name.add(1), name.add(2), name.add(3, activate=False)
    with pytest.raises(RequestError, match="only one of the two"):
        name.update(current=1, traffic={3: 100})
    promoted = name.update(traffic={2: 0, 3: 100})
    assert (promoted.current.number, promoted.release.traffic) == (3, {})
    assert name.catalog.rollback("a", None).current.number == 2
    assert not name.update(traffic={2: 100, 3: 0}).release.traffic
    assert name.catalog.rollback("a", None).current.number == 1


def test_staging_under_an_unloaded_name_keeps_the_version_that_was_live(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path, keep=3) as (manager, _):
            for value in (1, 2, 3):
                await add(manager, value)
            await manager.changes.rollback("a", 1)
            await manager.changes.update("a", Update(traffic={1: 90, 3: 10}))
            await manager.changes.unload("a")
            entry = await add(manager, 4, STAGED)
            assert (entry.current, entry.release.traffic) == (None, {})
            assert (await manager.changes.update("a", Update(current=1))).current.number == 1

    asyncio.run(run())


def test_a_promotion_brings_an_unloaded_name_back_without_its_source(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path, keep=3) as (manager, _):
            await add(manager, 1), await add(manager, 2)
            await manager.changes.unload("a")
            with pytest.raises(NotFoundError):
                await manager.changes.update("a", Update(aliases={"prod": 1}))
            await manager.changes.update("a", Update(current=2))
            served = manager.registry.entries["a"]
            assert (numbers(served), served.current.number) == ([1, 2], 2)
            assert manager.catalog.hidden() == {}

    asyncio.run(run())


def test_a_rejected_version_that_is_staged_again_is_a_candidate_like_any_other(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path, keep=3) as (manager, _):
            await add(manager, 1), await add(manager, 2)
            await manager.changes.rollback("a", None)
            staged = manager.descriptions.added(await add(manager, 2, STAGED), STAGED).added_version
            for value in range(3, 8):
                entry = await add(manager, value)
            assert entry.version(staged).is_staged

    asyncio.run(run())


def test_an_add_that_changes_nothing_leaves_a_retried_rollback_harmless(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path, keep=3) as (manager, _):
            for value in (1, 2, 3):
                await add(manager, value)
            await manager.changes.rollback("a", None)
            await add(manager, 2)
            assert (await manager.changes.rollback("a", None))[0].current.number == 2

    asyncio.run(run())
