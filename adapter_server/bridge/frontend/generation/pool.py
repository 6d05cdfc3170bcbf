"""Works through a list with a bounded number of tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


async def work_through(
    items: Sequence[ItemT], run: Callable[[ItemT], Awaitable[ResultT]], at_once: int
) -> list[ResultT]:
    """The results in the order of `items`. The first error ends all, and is raised."""
    waiting, results = iter(enumerate(items)), {}

    async def work() -> None:
        for index, item in waiting:
            results[index] = await run(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(len(items), at_once)):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [results[index] for index in range(len(items))]
