"""What a start makes of a catalog: the survey, the packed names, and the adapters to preload."""

import asyncio
import threading
from dataclasses import replace

import pytest
import torch

from adapter_commons.catalog import entries
from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import Arrival, Update
from adapter_commons.errors import NotFoundError, StorageError
from adapter_commons.identity.adapter import Adapter, Kind, Selection
from adapter_commons.identity.callers import ANONYMOUS
from adapter_commons.store.folder import open_store
from adapter_server.catalog_copy import follower
from adapter_server.releases import collector
from adapter_server.serving import preload, verifier
from adapter_server.serving.records import Account
from lora_bridge.factors import Factors, as_lora
from tests.support.memory_workers import manager_in_memory
from tests.support.models import TINY_BASE
from tests.unit.test_manager import add, use


def lora(digest, rank=8):
    return Adapter(digest, Kind.LORA, "LORA", 10, rank=rank, warnings=("é",), is_scaled=rank > 8)


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_PAGE_NAMES", 2)
    with open_store(tmp_path, "m", 3) as folder:
        catalog, soft = folder.catalog, Adapter("s", Kind.SOFT_PROMPT, "PROMPT_TUNING", 5, 300)
        for name, digest in (("b", "1"), ("B", "1"), ("a/x", "2"), ("b", "3"), ("gone", "4")):
            catalog.add(name, lora(digest), Origin.API)
        catalog.update("b", Update(traffic={1: 10, 2: 90}, aliases={"old": 1}), None, None)
        catalog.add("staged", lora("5", 32), Origin.API, arrival=Arrival(activate=False))
        catalog.add("pair", Selection((lora("6"),), soft).as_one(), Origin.API)
        catalog.add("hidden", lora("7", 128), Origin.FLAG)
        catalog.hide("hidden", Origin.FLAG)
        catalog.remove("gone", Origin.API)
        yield catalog


def test_packed_names_equal_those_that_are_read_plainly(catalog):
    packed, plain = catalog.entries(), catalog.changes()[1]
    assert dict(packed) == {name: entry for name, entry in plain.items() if entry}
    assert list(map(packed.size_bytes, packed)) == [plain[name].size_bytes for name in packed]
    assert [packed[name].etag for name in packed] == [plain[name].etag for name in packed]
    assert packed.released == ["b"]
    holders = {digest: sorted(packed.packed_with(digest)) for digest in "147s"}
    assert holders == {"1": ["B", "b"], "4": [], "7": [], "s": ["pair"]}


def test_no_room_for_the_packed_names_is_a_storage_error(catalog, monkeypatch):
    monkeypatch.setattr(entries, "_TABLES", f"{entries._TABLES} PRAGMA max_page_count = 1;")
    with pytest.raises(StorageError, match=r"disk is full.*TMPDIR"):
        catalog.entries()


def test_the_survey_has_every_size_and_keeps_declared_names_apart(catalog):
    found = catalog.survey()
    assert list(found.declared) == ["hidden"]
    sizes = sorted((each.rank, each.virtual_tokens, each.is_scaled) for each in found.sizes)
    assert sizes == [(0, 300, False), (8, 0, False), (32, 0, True)]


def restarted(tmp_path, steps, before=lambda: None):
    """`c` was used most, then `a`. `twin` has the files of `a`."""

    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            digests = {name: await add(manager, name, "abc".index(name)) for name in "abc"}
            await add(manager, "twin", 0)
            for model, requests in {"unknown": 9, "c": 5, "a": 3, "b": 1}.items():
                manager.ledger.add(ANONYMOUS, model, requests, 0, 0)
        before()
        async with manager_in_memory(tmp_path, may_defer=True) as (manager, workers):
            await steps(manager, workers, digests)

    asyncio.run(run())


def test_files_stay_while_a_packed_name_has_them(tmp_path, monkeypatch):
    async def steps(manager, workers, digests):
        await manager.changes.remove("a")
        await manager.collector.collect()
        assert await use(manager, "twin") == digests["a"]
        assert await manager.descriptions.names(loaded=True) == ["twin"]
        await manager.changes.remove("twin")
        await manager.collector.collect()
        assert (manager.store.digests(), workers.held) == ({digests["b"], digests["c"]}, set())

    monkeypatch.setattr(collector, "_GRACE_SECONDS", 0)
    restarted(tmp_path, steps)


def test_the_most_used_are_loaded_once_the_server_is_idle(tmp_path, monkeypatch):
    async def steps(manager, workers, digests):
        with manager.accounts.kept_open(Account()):
            loading = asyncio.create_task(manager.preload())
            await asyncio.sleep(0.1)
            assert not workers.held
        await loading
        assert workers.held == {digests["c"], digests["a"]}
        assert await use(manager, "b") in workers.held
        assert digests["c"] in workers.held

    monkeypatch.setattr(preload, "_QUIET_SECONDS", 0.01)
    restarted(tmp_path, steps)


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(("dtype", "checked"), [(torch.float32, "ac"), (torch.float16, "abc")])
def test_loras_of_one_shape_are_checked_once_unless_they_could_overflow(
    tmp_path, monkeypatch, dtype, checked, at_once
):
    async def run():
        async with manager_in_memory(tmp_path, replace(TINY_BASE, dtype=dtype)) as (manager, _):

            async def check(digest):
                seen.append(names[digest])
                await asyncio.sleep(0.05)

            manager.residency._checker.check, verifying = check, []
            for value, (name, rank) in enumerate({"a": 2, "b": 2, "c": 3}.items()):
                factors = Factors(torch.full((rank, 128), value + 1.0), torch.ones(128, rank))
                made = as_lora({"model.layers.0.self_attn.q_proj": factors}, "LORA", TINY_BASE)
                with manager.store.put(made) as stored:
                    names[stored.digest] = name
                    verifying.append(asyncio.create_task(manager.residency.verifier.verify(stored)))
                    if not at_once:
                        await verifying[-1]
            await asyncio.gather(*verifying)

    seen, names = [], {}
    monkeypatch.setattr(verifier, "read_adapter", lambda folder, _: folder.name)
    asyncio.run(run())
    assert "".join(sorted(seen)) == checked


def test_names_are_fetched_on_demand_until_a_large_catalog_has_been_read(tmp_path, monkeypatch):
    was_read, may_return, read = threading.Event(), threading.Event(), Catalog.entries

    def read_slowly(catalog):
        found = read(catalog)
        was_read.set()
        assert may_return.wait(20)
        return found

    def make_it_large():
        monkeypatch.setattr(follower, "_READ_AT_ONCE", 3)
        monkeypatch.setattr(Catalog, "entries", read_slowly)

    async def steps(manager, workers, digests):
        listing = asyncio.create_task(manager.descriptions.names())
        await asyncio.to_thread(was_read.wait, 20)
        for model in ("a@1", "nobody\0"):
            await manager.leasing.catch_up(model)
        assert await use(manager, "a") == digests["a"]
        # Both are newer than what the read has found.
        newer = await add(manager, "b", 7)
        manager.catalog.remove("c", Origin.API)
        await manager.follower.poll()
        assert not listing.done()
        may_return.set()
        assert await listing == ["a", "b", "twin"]
        assert await use(manager, "b") == newer
        with pytest.raises(NotFoundError):
            manager.leasing.lease("c")
        await manager.changes.remove("a")
        await manager.collector.collect()
        assert manager.store.digests() == {digests["a"], digests["b"], newer}

    monkeypatch.setattr(collector, "_GRACE_SECONDS", 0)
    restarted(tmp_path, steps, make_it_large)
