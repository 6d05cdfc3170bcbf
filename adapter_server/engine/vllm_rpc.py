"""What the API process asks of the workers, outside any step."""

from typing import Any

from vllm.lora.request import LoRARequest

from adapter_commons.adapter import Adapter, Kind
from adapter_commons.peft_folder import WEIGHTS_FILE
from adapter_commons.store import Store
from lora_bridge.reader import LinearShape


class Workers:
    def __init__(self, engine: Any, store: Store) -> None:
        self._engine = engine
        self._store = store
        self._loras: dict[str, LoRARequest] = {}

    async def adaptable_shapes(self, modules: list[str]) -> dict[str, LinearShape]:
        replies = await self._engine.collective_rpc("adaptable_lora_shapes", args=(modules,))
        return {module: LinearShape(*shape) for module, shape in replies[0].items()}

    async def load(self, adapter: Adapter) -> None:
        """Bring a stored adapter into every worker's host memory."""
        digest, folder = adapter.digest, self._store.path(adapter.digest)
        if adapter.kind is Kind.SOFT_PROMPT:
            file = str(folder / WEIGHTS_FILE)
            await self._engine.collective_rpc("load_soft_prompt", args=(digest, file))
        elif digest not in self._loras:
            # vLLM keys its prefix cache by name and path, so both carry the digest.
            self._loras[digest] = LoRARequest(digest, len(self._loras) + 1, str(folder))
            await self._engine.add_lora(self._loras[digest])

    def lora_request(self, adapter: Adapter) -> LoRARequest:
        return self._loras[adapter.digest]
