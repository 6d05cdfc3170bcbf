"""vLLM's worker with soft prompts and the LoRA fixes. It runs in the worker process.

The public methods that vLLM's worker lacks are called by RPC, between steps.
"""

from dataclasses import asdict, astuple
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform

from adapter_commons.adapter import Kind
from adapter_commons.lru import SlotReport
from adapter_server.limits import CONFIG_KEY
from lora_bridge.vllm_layers import adaptable_shapes, leave_embeddings_unwrapped
from lora_bridge.vllm_slots import LoraSlots
from prompt_adapter.overlay import Overlay
from prompt_adapter.reader import ROWS_KEY
from prompt_adapter.vllm_runner import RunnerHook
from prompt_adapter.vllm_slots import SoftPromptSlots

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker


class AdapterWorker(PlatformWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # Set here and not by flag, so that the API process keeps the `prompt_embeds` field closed.
        vllm_config.model_config.enable_prompt_embeds = True
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The slots are allocated here, so that memory profiling counts them."""
        leave_embeddings_unwrapped(self.model_runner)
        super().load_model(*args, **kwargs)
        self._lora_slots = self._observe_lora_slots() if self.lora_config else None

        count, tokens = self.vllm_config.additional_config[CONFIG_KEY]
        width, dtype = self.model_config.get_inputs_embeds_size(), self.model_config.dtype
        with set_current_vllm_config(self.vllm_config), self.device:
            slots = SoftPromptSlots(count, tokens, width, dtype)
        self._overlay = Overlay(slots.by_slot())
        self._hook = RunnerHook(self.model_runner, self._overlay)

    def execute_model(self, scheduler_output: Any) -> Any:
        self._hook.track(scheduler_output)
        if self._lora_slots:
            self._lora_slots.track(scheduler_output)
        return super().execute_model(scheduler_output)

    def add_lora(self, lora_request: Any) -> Any:
        assert self._lora_slots
        self._lora_slots.note_load(lora_request)
        return super().add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> Any:
        assert self._lora_slots
        self._lora_slots.note_unload(lora_id)
        return super().remove_lora(lora_id)

    def load_soft_prompt(self, digest: str, file: str) -> None:
        self._overlay.load(digest, load_file(file)[ROWS_KEY])

    def load_token_embeddings(self, digest: str, token_ids: list[int]) -> None:
        """A soft prompt that stands for real tokens, for the self-check."""
        with torch.inference_mode():
            rows = self.get_model().embed_input_ids(torch.tensor(token_ids, device=self.device))
        self._overlay.load(digest, rows)

    def drop_soft_prompt(self, digest: str) -> None:
        self._overlay.drop(digest)

    def adaptable_lora_shapes(self, modules: list[str]) -> dict[str, tuple[int, ...]]:
        shapes = adaptable_shapes(self._lora_manager, modules)
        return {module: astuple(shape) for module, shape in shapes.items()}

    def slot_reports(self) -> dict[str, dict[str, Any]]:
        loras = self._lora_slots.report() if self._lora_slots else SlotReport([])
        return {
            Kind.SOFT_PROMPT.value: asdict(self._overlay.report()),
            Kind.LORA.value: asdict(loras),
        }

    def _observe_lora_slots(self) -> LoraSlots:
        if not current_platform.is_cpu():
            return LoraSlots(self._lora_manager, None)
        from lora_bridge.vllm_cpu_punica import use_grouped_kernel

        return LoraSlots(self._lora_manager, use_grouped_kernel(self._lora_manager).slot_refilled)

    @property
    def _lora_manager(self) -> Any:
        return self.model_runner.lora_manager._adapter_manager
