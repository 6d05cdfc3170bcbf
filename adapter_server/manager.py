"""Takes adapters from their source to the workers, and says what a `model` stands for."""

import asyncio
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from adapter_commons.adapter import Adapter, Kind, Selection
from adapter_commons.base_model import BaseModel
from adapter_commons.errors import NotFoundError, RequestError, naming_adapter, quote
from adapter_commons.names import MAX_NAME_LENGTH
from adapter_commons.store import Store
from adapter_server.families import read_adapter
from adapter_server.limits import Limits
from lora_bridge.fit import check_modules
from lora_bridge.reader import module_shapes

if TYPE_CHECKING:
    from adapter_server.engine.vllm_rpc import Workers


class AdapterManager:
    def __init__(self, base: BaseModel, limits: Limits, store: Store, workers: "Workers") -> None:
        self.base = base
        self._limits = limits
        self._store = store
        self._workers = workers
        self._adapters: dict[str, Adapter] = {}

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        return self._adapters

    async def add(self, name: str, source: Path) -> None:
        """Everything that can fail does so here: an exception in a step kills the engine."""
        with naming_adapter(name):
            canonical = await asyncio.to_thread(read_adapter, source, self.base)
            self._limits.check(canonical.kind, canonical.virtual_tokens, canonical.rank)
            if canonical.kind is Kind.LORA:
                wanted = module_shapes(canonical.tensors)
                check_modules(wanted, await self._workers.adaptable_shapes(list(wanted)))
        adapter = await asyncio.to_thread(self._store.put, canonical)
        await self._workers.load(adapter)
        self._adapters[name] = adapter

    def select(self, model: str) -> Selection:
        """`model` is an adapter's name, or a LoRA's and a soft prompt's joined by `+`."""
        adapters = [self._find(name) for name in model.split("+", 2)]
        by_kind = {adapter.kind: adapter for adapter in adapters}
        if len(by_kind) < len(adapters):
            raise RequestError(
                f"{quote(model)} joins adapters of one kind; `+` joins one LoRA and one soft prompt"
            )
        return Selection(by_kind.get(Kind.SOFT_PROMPT), by_kind.get(Kind.LORA))

    def _find(self, name: str) -> Adapter:
        if name in self._adapters:
            return self._adapters[name]
        if name in self.base.served_names:
            raise RequestError(f"{quote(name)} is the base model; `+` joins two adapters")
        known = [*self.base.served_names, *self._adapters]
        near = get_close_matches(name[:MAX_NAME_LENGTH], known)
        hint = f"did you mean {' or '.join(map(quote, near))}? " if near else ""
        raise NotFoundError(f"no model is named {quote(name)}; {hint}GET /v1/models lists them")
