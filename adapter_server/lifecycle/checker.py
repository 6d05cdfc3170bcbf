"""Reads an adapter and checks it against this engine, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor

from adapter_commons.admission.limits import Limits
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_server.kinds import KINDS, check_room
from adapter_server.lifecycle.workers import Workers
from lora_bridge.fit import check_modules


class Checker:
    """Everything that can fail does so here: an exception in a step kills the engine."""

    def __init__(self, base: BaseModel, limits: Limits, workers: Workers) -> None:
        self.base = base
        self.limits = limits
        self._workers = workers

    async def check(
        self, make: Callable[[], CanonicalAdapter], threads: Executor | None = None
    ) -> CanonicalAdapter:
        """`make` reads or computes the adapter, in one of `threads`."""
        canonical = await asyncio.get_running_loop().run_in_executor(threads, make)
        check_room(canonical, self.limits)
        if wanted := KINDS[canonical.kind].shapes(canonical):
            check_modules(wanted, await self._workers.adaptable_shapes(list(wanted)))
        return canonical
