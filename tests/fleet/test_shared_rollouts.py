"""A rollout is judged by all replicas' figures in PostgreSQL."""

import asyncio

import pytest

from tests.support.memory_workers import manager_in_memory
from tests.unit.test_rollouts import check_the_whole_fleet_is_judged

pytestmark = pytest.mark.slow


def test_the_whole_fleet_is_judged(fleet):
    async def run():
        async with (
            manager_in_memory(None, folder=fleet.replica()) as (one, _),
            manager_in_memory(None, folder=fleet.replica()) as (other, _),
        ):
            await check_the_whole_fleet_is_judged(one, other)

    asyncio.run(run())
