"""What the API process asks of the workers, outside any step."""

import asyncio
from itertools import count
from typing import Any

from vllm.lora.request import LoRARequest

from adapter_commons.adapter import Adapter, InlinePrompt, Kind
from adapter_commons.checkpoint import LinearShape
from adapter_commons.lru import SlotReport
from adapter_commons.peft_layout import WEIGHTS_FILE
from adapter_commons.store import Store
from lora_bridge.factors import adapts_embedding


class Workers:
    def __init__(self, engine: Any, store: Store) -> None:
        self._engine = engine
        self._store = store
        self._loras: dict[str, LoRARequest] = {}
        self._lora_ids = count(1)
        self._shapes: dict[str, LinearShape] = {}
        # The digests of the loaded LoRAs that adapt the input embedding.
        self.on_embedding: set[str] = set()
        # A sleeping engine has released its device memory, so loads and unloads wait for this.
        self.awake = asyncio.Event()
        self.awake.set()

    async def adaptable_shapes(self, modules: list[str]) -> dict[str, LinearShape]:
        """The last answer is kept: most LoRAs adapt the same modules, and a call awaits a step."""
        if modules != list(self._shapes):
            replies = await self._engine.collective_rpc("adaptable_lora_shapes", args=(modules,))
            self._shapes = {module: LinearShape(*shape) for module, shape in replies[0].items()}
        return self._shapes

    async def load(self, adapter: Adapter) -> None:
        """Bring a stored adapter into every worker's host memory.

        The caller stays within `--max-cpu-loras`. Otherwise vLLM would evict a LoRA by itself,
        and read it again inside a step, where an error kills the engine.
        """
        try:
            await self._load(adapter)
        except Exception:
            await self.unload(adapter)  # Some ranks may have it, or a part of it.
            raise

    async def _load(self, adapter: Adapter) -> None:
        digest, folder = adapter.digest, self._store.path(adapter.digest)
        file = str(folder / WEIGHTS_FILE)
        if adapter.kind is Kind.LORA and await asyncio.to_thread(adapts_embedding, file):
            self.on_embedding.add(digest)
        await self.awake.wait()
        if isinstance(adapter, InlinePrompt):
            await self._engine.collective_rpc("load_inline_prompt", args=(digest, adapter.content))
            return
        if adapter.kind is not Kind.LORA:
            await self._engine.collective_rpc("load_rows", args=(adapter.kind.value, digest, file))
            return
        # vLLM keys its prefix cache by name and path, so both carry the digest.
        self._loras[digest] = LoRARequest(digest, next(self._lora_ids), str(folder))
        await self._engine.add_lora(self._loras[digest])

    async def unload(self, adapter: Adapter) -> None:
        """The caller makes sure that no request uses it."""
        await self.awake.wait()
        if adapter.kind is not Kind.LORA:
            await self._engine.collective_rpc("drop_rows", args=(adapter.digest,))
        elif lora := self._loras.pop(adapter.digest, None):
            self.on_embedding.discard(adapter.digest)
            await self._engine.remove_lora(lora.lora_int_id)

    def lora_request(self, adapter: Adapter) -> LoRARequest:
        return self._loras[adapter.digest]

    async def slot_reports(self) -> dict[Kind, SlotReport]:
        replies = await self._engine.collective_rpc("slot_reports")
        return {Kind(kind): SlotReport(**report) for kind, report in replies[0].items()}
