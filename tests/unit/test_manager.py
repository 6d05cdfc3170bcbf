"""The policy of changing, leasing and collecting, against workers in memory."""

import asyncio
from dataclasses import replace

import pytest

from adapter_commons.errors import (
    AdapterError,
    BusyError,
    NotFoundError,
    RequestError,
    UnavailableError,
)
from adapter_commons.identity.adapter import Adapter, Kind, Selection
from adapter_server.kinds import KINDS
from adapter_server.releases import collector
from tests.support.memory_workers import manager_in_memory
from tests.unit.test_store import canonical


def scenario(steps):
    """Runs `steps` with the adapters `a`, `b` and `c`."""

    def test(tmp_path, monkeypatch):
        async def run():
            async with manager_in_memory(tmp_path) as (manager, workers):
                for value, name in enumerate("abc"):
                    await add(manager, name, value)
                await steps(manager, workers)

        monkeypatch.setattr(collector, "_GRACE_SECONDS", 0)
        asyncio.run(run())

    return test


async def add(manager, name, value):
    entry = await manager.changes.add_made(name, lambda: canonical(value))
    return entry.current.adapter.digest


async def use(manager, model):
    with manager.leasing.lease(model) as lease:
        async with lease.running():
            return lease.selection.prompt.digest


@scenario
async def test_a_lease_keeps_its_version_through_a_replace_and_a_remove(manager, workers):
    with manager.leasing.lease("a") as lease:
        old = lease.selection.prompt.digest
        await add(manager, "a", 7)
        await manager.changes.remove("a")
        await manager.collector.collect()
        async with lease.running():
            assert (str(lease), workers.held) == ("a@1", {old})
        with pytest.raises(NotFoundError):
            manager.leasing.lease("a")
    await manager.collector.collect()
    assert (old in manager.store.digests(), workers.held) == (False, set())


@scenario
async def test_files_stay_while_any_name_has_them(manager, workers):
    twin = await add(manager, "twin", 0)
    await manager.changes.remove("a")
    await manager.collector.collect()
    assert await use(manager, "twin") == twin


@scenario
async def test_a_rollback_returns_to_the_replaced_version(manager, workers):
    first, second, _ = (
        await use(manager, "a"),
        await add(manager, "a", 7),
        await add(manager, "a", 8),
    )
    await manager.changes.rollback("a", None)
    await manager.collector.collect()
    assert await use(manager, "a") == second
    assert first not in manager.store.digests() | workers.held


@scenario
async def test_a_refused_add_changes_nothing(manager, workers):
    before = manager.store.digests()
    with pytest.raises(AdapterError, match="--max-prompt-adapter-tokens 5"):
        await manager.changes.add_made("a", lambda: replace(canonical(9), virtual_tokens=5))
    assert (manager.registry.entry("a").current.number, manager.store.digests()) == (1, before)


@scenario
async def test_the_least_recently_used_is_unloaded(manager, workers):
    a, _, _, c = [await use(manager, name) for name in "abac"]
    assert workers.held == {a, c}


@scenario
async def test_requests_wait_for_their_turn_up_to_a_limit(manager, workers):
    with manager.leasing.lease("a") as lease:
        async with lease.running():
            waiting = asyncio.create_task(use(manager, "b"))
            await asyncio.sleep(0)
            with pytest.raises(BusyError):
                await use(manager, "c")
            assert not waiting.done()
    assert await waiting in workers.held


@scenario
async def test_a_failed_load_names_the_adapter_and_frees_its_turn(manager, workers):
    workers.failing = True
    with pytest.raises(UnavailableError, match="'a' is refused: a worker could not load it"):
        await use(manager, "a")
    workers.failing = False
    assert {await use(manager, "b")} == workers.held


@scenario
async def test_two_prompt_adapters_make_no_pair(manager, workers):
    with pytest.raises(RequestError, match="joins adapters of one kind"):
        manager.leasing.lease("a+b")


def test_a_pair_has_one_part_for_the_weights_and_one_in_front():
    lora, table = Adapter("l", Kind.LORA, "", 0, rank=1), Adapter("t", Kind.EMBEDDING, "", 0)
    prefix, both = Adapter("p", Kind.PREFIX, "", 0, 3), Selection((lora, table)).as_one()
    assert Selection.of([prefix, both]).as_one().parts == (lora, table, prefix)
    assert Selection.of([lora, table]) is None


def test_every_kind_that_the_catalog_may_store_has_an_object():
    assert {*KINDS, Kind.PAIR, Kind.TOKENIZER} == {*Kind}
