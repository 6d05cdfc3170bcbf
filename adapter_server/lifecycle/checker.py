"""Reads an adapter and checks it against this engine, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from adapter_commons.adapter import Kind
from adapter_commons.base_model import BaseModel
from adapter_commons.canonical import CanonicalAdapter
from adapter_server.limits import Limits
from lora_bridge.factors import module_shapes
from lora_bridge.fit import check_modules

if TYPE_CHECKING:
    from adapter_server.lifecycle.vllm_rpc import Workers


class Checker:
    """Everything that can fail does so here: an exception in a step kills the engine."""

    def __init__(self, base: BaseModel, limits: Limits, workers: "Workers") -> None:
        self.base = base
        self.limits = limits
        self._workers = workers

    async def check(
        self, make: Callable[[], CanonicalAdapter], threads: Executor | None = None
    ) -> CanonicalAdapter:
        """`make` reads or computes the adapter, in one of `threads`."""
        canonical = await asyncio.get_running_loop().run_in_executor(threads, make)
        for part in canonical.stored:
            self.limits.check(part.kind, part.virtual_tokens, part.rank)
        if canonical.kind is Kind.LORA:
            wanted = module_shapes(canonical.tensors)
            check_modules(wanted, await self._workers.adaptable_shapes(list(wanted)))
        return canonical
