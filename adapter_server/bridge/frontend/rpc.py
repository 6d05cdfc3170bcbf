"""What the API process asks of the workers, outside any step."""

import asyncio
from itertools import count
from typing import Any

from vllm.lora.request import LoRARequest

from adapter_commons.identity.adapter import Adapter, InlinePrompt, Kind, Selection
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.sources.peft_layout import WEIGHTS_FILE
from adapter_commons.store.files import Store
from adapter_commons.store.packed import PackedCopy
from adapter_commons.worker.device_slots import SlotReport
from adapter_server.bridge.contract import frontend as patches


class EngineWorkers:
    def __init__(self, engine: Any, store: Store) -> None:
        self.engine = engine
        self._store = store
        self._loras: dict[str, LoRARequest] = {}
        self._lora_ids = count(1)
        # The digests of the loaded LoRAs that have a trained tower.
        self._towers: set[str] = set()
        self._shapes: dict[str, LinearShape] = {}
        # A sleeping engine has released its device memory, so loads and unloads wait for this.
        self.awake = asyncio.Event()
        self.awake.set()
        patches.IMAGE_KEY.set(engine.input_processor, self._image_key)

    def _image_key(self, image: str, lora: LoRARequest | None) -> str:
        """`image` is a hash or a caller's `uuid`, which must not be able to name a tower's key."""
        own = lora.lora_name if lora and lora.lora_name in self._towers else ""
        return f"[{own}]{image}" if own or image.startswith("[") else image

    async def adaptable_shapes(self, modules: list[str]) -> dict[str, LinearShape]:
        """The last answer is kept: most LoRAs adapt the same modules, and a call awaits a step."""
        if modules != list(self._shapes):
            replies = await self._call("adaptable_lora_shapes", modules)
            self._shapes = {module: LinearShape(*shape) for module, shape in replies[0].items()}
        return self._shapes

    async def load(self, adapter: Adapter, copy: PackedCopy | None = None) -> None:
        """Beyond `--max-cpu-loras`, vLLM would evict a LoRA and read it again inside a step."""
        try:
            await self._load(adapter, copy)
        except Exception:
            await self.unload(adapter)  # Some ranks may have it, or a part of it.
            raise

    async def _load(self, adapter: Adapter, copy: PackedCopy | None) -> None:
        digest, folder = adapter.digest, self._store.path(adapter.digest)
        file = str(folder / WEIGHTS_FILE)
        await self.awake.wait()
        if isinstance(adapter, InlinePrompt):
            await self._call("load_inline_prompt", digest, adapter.content)
        elif adapter.kind is Kind.LORA:
            # vLLM keys its prefix cache by name and path, so both carry the digest.
            fields = (digest, next(self._lora_ids), str(folder))
            self._loras[digest] = LoRARequest(*fields)
            self._towers |= {digest} if adapter.has_tower else set()
            if copy:
                method = "add_and_pack_lora" if copy.is_new else "add_packed_lora"
                await self._call(method, str(copy.file), *fields)
            else:
                await self.engine.add_lora(self._loras[digest])
        else:
            await self._call("load_adapter", adapter.kind.value, digest, file)

    async def model_problem(self) -> str | None:
        return next(filter(None, await self._call("model_problem")), None)

    async def backend_summary(self) -> str | None:
        summary: str | None = (await self._call("backend_summary"))[0]
        return summary

    async def packed_form(self) -> str | None:
        """None if LoRAs get no packed copies. Of several engines, only one would tell its form."""
        parallel = self.engine.vllm_config.parallel_config
        if parallel.world_size > 1 or parallel.data_parallel_size > 1:
            return None
        form: str | None = (await self._call("packed_form"))[0]
        return form

    async def load_probe(
        self, probe: Adapter, number: int, *tokens: list[int]
    ) -> tuple[bool, str | None]:
        """Whether this model takes the probe, and any rank's problem with it."""
        digest, lora_id = probe.digest, next(self._lora_ids)
        replies = await self._call("load_probe", probe.kind.value, number, digest, lora_id, *tokens)
        if probe.kind is Kind.LORA and replies[0][0]:
            self._loras[digest] = LoRARequest(digest, lora_id, digest)
        return replies[0][0], next((problem for _, problem in replies if problem), None)

    async def unload(self, adapter: Adapter) -> None:
        await self.awake.wait()
        self._towers.discard(adapter.digest)
        if lora := self._loras.pop(adapter.digest, None):
            await self.engine.remove_lora(lora.lora_int_id)
        else:
            await self._call("drop_adapter", adapter.digest)

    def lora_request(self, selection: Selection) -> LoRARequest | None:
        """What vLLM itself must know of adapters that are loaded."""
        loras = (self._loras[a.digest] for a in selection.weights if a.kind is Kind.LORA)
        return next(loras, None)

    async def slot_reports(self) -> dict[Kind, SlotReport]:
        replies = await self._call("slot_reports")
        return {Kind(kind): SlotReport(**report) for kind, report in replies[0].items()}

    async def _call(self, method: str, *args: object) -> Any:
        return await self.engine.collective_rpc(method, args=args)
