"""A mix on a replica that has none of its LoRAs' files."""

import asyncio

import pytest

from adapter_commons.admission.limits import Room
from adapter_commons.identity.adapter import Kind
from adapter_commons.sources.peft_layout import hash_files
from tests.support.memory_workers import manager_in_memory
from tests.support.models import describe
from tests.unit.test_mixes import use

pytestmark = pytest.mark.slow


def test_a_replica_makes_the_stored_merges_files_and_keeps_none(fleet, llama_zoo):
    options = {"base": describe(llama_zoo.model), "rooms": {Kind.LORA: Room(2, 64, 4, 2)}}
    replica, loaded = fleet.replica(cache_bytes=0), []

    async def run():
        async with (
            manager_in_memory(None, folder=fleet.replica(), **options) as (writer, _),
            manager_in_memory(None, folder=replica, **options) as (reader, workers),
        ):
            load = workers.load

            async def read_and_load(adapter):
                loaded.append(hash_files(replica.store.path(adapter.digest)))
                await load(adapter)

            workers.load = read_and_load
            for name in ("wide", "qv"):
                await writer.changes.add(name, llama_zoo.loras[name])
            await reader.leasing.catch_up("0.7*wide+0.3*qv")
            # A loaded mix needs no files. The next one downloads its LoRAs again.
            for mix in ("0.7*wide+0.3*qv", "0.7*wide+0.3*qv", "0.5*wide"):
                await use(reader, mix)
                replica.store.trim()
            assert len(fleet.weights()) == 2 and len(loaded) == 2
            assert not [*replica.path.glob("*/*")]
            stored = await writer.combiner.merge("half", {"wide": 0.5})
            assert loaded[1] == stored.current.adapter.digest

    asyncio.run(run())
