"""vLLM's worker with prompt adapters and the LoRA fixes. It runs in the worker process.

The public methods that vLLM's worker lacks are called by RPC, between steps.
"""

from contextlib import nullcontext
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform

from adapter_commons.adapter import Kind
from adapter_commons.batch import BatchLayout
from adapter_commons.lru import SlotReport
from adapter_commons.peft_layout import WEIGHTS_FILE
from adapter_server.engine.vllm_cpu_layers import speed_up_layers
from adapter_server.engine.vllm_runner import after_embedding, around_scoring
from adapter_server.limits import CONFIG_KEY
from lora_bridge import vllm_layers
from lora_bridge.vllm_slots import LoraSlots
from lora_bridge.vllm_vocabulary import VocabularyLoras
from prompt_adapter.overlay import Overlay
from prompt_adapter.rows import ROWS_KEY
from prompt_adapter.spans import SpanFinder, virtual_spans
from prompt_adapter.vllm_prefixes import Prefixes
from prompt_adapter.vllm_slots import SoftPromptSlots

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker

    from lora_bridge.vllm_cpu_punica import FusedPunicaWrapper, empty_slots
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker


class AdapterWorker(PlatformWorker):
    # These exist only with LoRA, and with prefixes.
    _lora_slots: LoraSlots
    _vocabulary: VocabularyLoras
    _cpu_kernel: "FusedPunicaWrapper | None" = None
    _prefixes: Prefixes | None = None

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # Set here and not by flag, so that the API process keeps the `prompt_embeds` field closed.
        vllm_config.model_config.enable_prompt_embeds = True
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The slots are allocated here, so that memory profiling counts them."""
        vllm_layers.leave_embeddings_unwrapped(self.model_runner)
        with empty_slots() if current_platform.is_cpu() else nullcontext():
            super().load_model(*args, **kwargs)
        count, tokens = self.vllm_config.additional_config[CONFIG_KEY]
        width, dtype = self.model_config.get_inputs_embeds_size(), self.model_config.dtype
        if current_platform.is_cpu():
            speed_up_layers(self.get_model(), self.vllm_config)
        with set_current_vllm_config(self.vllm_config):
            if self.lora_config:
                self._set_up_lora()
            with self.device:
                slots = SoftPromptSlots(count, tokens, width, dtype)
        self._overlay, self._spans = Overlay(slots.by_slot()), SpanFinder()
        after_embedding(self.model_runner, self._edit_embeddings)

    def execute_model(self, scheduler_output: Any) -> Any:
        self._spans.track(scheduler_output)
        if self.lora_config:
            self._lora_slots.track(scheduler_output)
            self._vocabulary.track(scheduler_output)
        return super().execute_model(scheduler_output)

    def add_lora(self, lora_request: Any) -> Any:
        self._lora_slots.note_load(lora_request)
        file = Path(lora_request.lora_path, WEIGHTS_FILE)
        self._vocabulary.load(lora_request.lora_name, str(file))
        added = super().add_lora(lora_request)
        if self._cpu_kernel:
            self._cpu_kernel.pack(lora_request.lora_int_id)
        return added

    def remove_lora(self, lora_id: int) -> Any:
        self._vocabulary.drop(self._lora_slots.note_unload(lora_id))
        if self._cpu_kernel:
            self._cpu_kernel.drop(lora_id)
        return super().remove_lora(lora_id)

    def load_prompt_adapter(self, kind: str, digest: str, file: str) -> None:
        holder = self._prefixes if kind == Kind.PREFIX else self._overlay
        assert holder
        holder.load(digest, load_file(file)[ROWS_KEY])

    def drop_prompt_adapter(self, digest: str) -> None:
        self._overlay.drop(digest)
        if self._prefixes:
            self._prefixes.drop(digest)

    def load_token_embeddings(self, digest: str, token_ids: list[int]) -> None:
        """A soft prompt that stands for real tokens, for the self-check."""
        with torch.inference_mode():
            rows = self.get_model().embed_input_ids(torch.tensor(token_ids, device=self.device))
        self._overlay.load(digest, rows)

    def start_recording_prefix(self) -> str | None:
        """Turns prefixes on, which their self-check must then prove. Returns any problem."""
        self._prefixes = Prefixes(self.vllm_config, self.model_runner, self.device)
        self._prefixes.start_recording()
        return self._prefixes.problem

    def load_recorded_prefix(self, digest: str, tokens: int) -> str | None:
        assert self._prefixes
        return self._prefixes.load_recorded(digest, tokens)

    def adaptable_lora_shapes(self, modules: list[str]) -> dict[str, tuple[int, ...]]:
        shapes = vllm_layers.adaptable_shapes(self._lora_manager, self._vocabulary.shapes, modules)
        return {module: astuple(shape) for module, shape in shapes.items()}

    def slot_reports(self) -> dict[str, dict[str, Any]]:
        loras = self._lora_slots.report() if self.lora_config else SlotReport([])
        return {
            Kind.SOFT_PROMPT.value: asdict(self._overlay.report()),
            Kind.LORA.value: asdict(loras),
        }

    def _edit_embeddings(self, batch: BatchLayout, ids: torch.Tensor, embeds: torch.Tensor) -> None:
        # In this order, since a LoRA on the embedding must not reach a soft prompt's rows.
        if self.lora_config:
            self._vocabulary.apply(batch, ids, embeds)
        if self._spans.requests:
            self._overlay.apply(virtual_spans(batch, self._spans.requests), embeds)

    def _set_up_lora(self) -> None:
        manager = self._lora_manager
        if current_platform.is_cpu():
            self._cpu_kernel = FusedPunicaWrapper(manager)
        self._lora_slots = LoraSlots(manager)
        vllm_layers.tolerate_vocabulary_factors(manager)
        self._vocabulary = VocabularyLoras(self.get_model(), self.vllm_config, self.device)
        around_scoring(self.model_runner, self._vocabulary.scoring)

    @property
    def _lora_manager(self) -> Any:
        return self.model_runner.lora_manager._adapter_manager
