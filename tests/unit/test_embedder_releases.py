"""Embedders and rerankers in the store, and what may be made of their versions."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest

from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import Arrival, Update
from adapter_commons.errors import AdapterError, ConflictError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_layout import SENTENCE_FILES
from adapter_commons.store.files import digest_of
from adapter_server.kinds import read_adapter
from adapter_server.releases.changes import Adding
from tests.support.memory_workers import manager_in_memory
from tests.support.zoo import Zoo
from tests.unit.test_embedder_sources import ROOMS
from tests.unit.test_embedders import saved  # noqa: F401 (a fixture)

# ruff: noqa: F811 (the fixture)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STAGING = Adding(arrival=Arrival(activate=False))


@pytest.fixture
def started(tiny_base, tmp_path):
    @asynccontextmanager
    async def started():
        async with manager_in_memory(tmp_path / "store", tiny_base, 5, rooms=ROOMS) as (manager, _):
            yield manager

    return started


def test_they_are_the_same_after_a_restart(started, saved, tiny_base):
    async def run():
        async with started() as manager:
            added = [await manager.changes.add(n, folder) for n, folder in saved.folders.items()]
            options = Options(pooling="mean")
            added.append(await manager.changes.add("bare", saved.folder / "bare", options=options))
        async with started() as manager:
            for entry in added:
                adapter = manager.registry.version(entry.name).adapter
                assert adapter == entry.current.adapter and adapter.framing
                with manager.leasing.lease(entry.name) as lease:
                    async with lease.running():
                        assert lease.selection.pooling == adapter.pooling
                for part in adapter.stored:
                    again = read_adapter(manager.store.path(part.digest), tiny_base)
                    assert (digest_of(again), again.beside) == (part.digest, ())

    asyncio.run(run())


def test_no_split_has_an_embedder(started, saved, tmp_path):
    chat, other = (Zoo(saved.model, tmp_path).save_prompt(name, 2) for name in "ab")
    last, dense = saved.folders["last"], saved.folders["dense"]

    async def run():
        async with started() as manager:
            changes = manager.changes

            async def update(**fields):
                entry = await changes.update("a", Update(**fields))
                return entry.current.number, entry.release.traffic

            for folder in (chat, other):
                await changes.add("a", folder)
            await update(traffic={1: 50, 2: 50})
            for folder in (last, dense):
                await changes.add("a", folder, adding=STAGING)
            for fields in (
                {"traffic": {2: 99, 3: 1}},
                {"traffic": {3: 50, 4: 50}},
                {"current": 3, "traffic": {3: 50, 4: 50}},
                {"current": 3, "traffic": {1: 50, 2: 50}},
            ):
                with pytest.raises(ConflictError, match="must never share an index"):
                    await update(**fields)
            # Each way to make an embedder current ends a split.
            assert await update(current=3) == (3, {})
            assert await update(traffic={3: 0, 4: 100}) == (4, {})
            await update(current=2, traffic={1: 50, 2: 50})
            assert (await changes.rollback("a", 3))[0].release.traffic == {}
            for origin, folder in ((Origin.API, dense), (Origin.FLAG, last), (Origin.WATCH, dense)):
                await update(current=2, traffic={1: 50, 2: 50}, aliases={"x": 1, "y": 2})
                entry = await changes.add("a", folder, origin)
                assert (entry.current.adapter.kind, entry.release.traffic) == (Kind.EMBEDDER, {})

    asyncio.run(run())


def test_rerankers_may_be_split(started, saved, tmp_path):
    plain = shutil.copytree(saved.folders["head"], tmp_path / "plain")
    for name in SENTENCE_FILES:
        (plain / name).unlink(missing_ok=True)

    async def run():
        async with started() as manager:
            for folder in (saved.folders["tokens"], saved.folders["head"], plain):
                await manager.changes.add("a", folder)
            return await manager.changes.update("a", Update(traffic={1: 20, 2: 30, 3: 50}))

    assert asyncio.run(run()).release.traffic == {1: 20, 2: 30, 3: 50}


@pytest.mark.parametrize(("name", "kind"), [("last", "embedder"), ("tokens", "classifier")])
def test_they_are_in_no_merge_and_no_pair(started, saved, tmp_path, name, kind):
    async def run():
        async with started() as manager:
            await manager.changes.add("a", saved.folders[name])
            await manager.changes.add("prompt", Zoo(saved.model, tmp_path).save_prompt("p", 2))
            with pytest.raises(AdapterError, match=rf"no plain LoRA \({kind}\)"):
                await manager.combiner.merge("b", {"a": 0.5})
            with pytest.raises(AdapterError, match="its parts are no pair"):
                await manager.combiner.compose("b", ["a", "prompt"])

    asyncio.run(run())
