"""vLLM's worker with prompt adapters and the LoRA fixes. It runs in the worker process.

The public methods that vLLM's worker lacks are called by RPC, between steps.
"""

from contextlib import nullcontext
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, load_file, save
from vllm.config import set_current_vllm_config
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from adapter_commons.adapter import Kind
from adapter_commons.batch import BatchLayout, TokenRows
from adapter_commons.errors import StartupError
from adapter_commons.lru import SlotReport
from adapter_commons.peft_layout import WEIGHTS_FILE
from adapter_server.activations.query import Job, Output
from adapter_server.activations.vllm_pass import FirstLayers
from adapter_server.engine.vllm_base_layers import match_transformers
from adapter_server.engine.vllm_blocks import clear_every_layer, clear_new_blocks
from adapter_server.engine.vllm_cpu_layers import speed_up_layers
from adapter_server.engine.vllm_overflow import OverflowWatch
from adapter_server.engine.vllm_ranks import in_lockstep, last_rank_raises
from adapter_server.engine.vllm_runner import (
    after_embedding,
    around_scoring,
    spare_embeddings_from_penalties,
)
from adapter_server.engine.vllm_sampler import mend_sampler
from adapter_server.limits import CONFIG_KEY
from adapter_server.log import log_events
from lora_bridge import vllm_layers
from lora_bridge.tables import Tables
from lora_bridge.vllm_slots import LoraSlots
from lora_bridge.vllm_vocabulary import VocabularyLoras, embedding_scale
from prompt_adapter.overlay import Overlay
from prompt_adapter.rows import ROWS_KEY
from prompt_adapter.spans import Span, SpanFinder, virtual_spans
from prompt_adapter.vllm_prefixes import Prefixes
from prompt_adapter.vllm_slots import SoftPromptSlots

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker

    from lora_bridge.vllm_cpu_punica import FusedPunicaWrapper, empty_slots
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker


class AdapterWorker(PlatformWorker):
    # These exist only with LoRA, on a CPU, with prefixes, and with embedding tables.
    _lora_slots: LoraSlots
    _vocabulary: VocabularyLoras
    _cpu_kernel: "FusedPunicaWrapper | None" = None
    _prefixes: Prefixes | None = None
    _tables: Tables | None = None

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # Set here and not by flag, so that the API process keeps the `prompt_embeds` field closed.
        vllm_config.model_config.enable_prompt_embeds = True
        log_events()
        clear_new_blocks()
        self._overflow = OverflowWatch()
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The slots are allocated here, so that memory profiling counts them."""
        vllm_layers.leave_embeddings_unwrapped(self.model_runner)
        with empty_slots() if current_platform.is_cpu() else nullcontext():
            super().load_model(*args, **kwargs)
        count, tokens, tables = self.vllm_config.additional_config[CONFIG_KEY]
        width, dtype = self.model_config.get_inputs_embeds_size(), self.model_config.dtype
        match_transformers(self.get_model())
        if current_platform.is_cpu():
            speed_up_layers(self.get_model(), self.vllm_config)
        with set_current_vllm_config(self.vllm_config):
            if self.lora_config:
                self._set_up_lora()
            with self.device:
                slots = SoftPromptSlots(count, tokens, width, dtype)
            if tables:
                self._tables = self._make_tables(tables)
        self._overlay, self._spans, self._tokens = (
            Overlay(slots.by_slot()),
            SpanFinder(),
            TokenRows(),
        )
        spare_embeddings_from_penalties(self.model_runner)
        after_embedding(self.model_runner, self._edit_embeddings)
        if not hasattr(self.model_runner, "req_states"):
            mend_sampler(self.model_runner)
            if current_platform.is_cpu():
                clear_every_layer(self.model_runner)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self._overflow.attach(self.model_runner, self.get_model())
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        self._spans.track(scheduler_output)
        self._tokens.track(scheduler_output)
        if self._tables:
            self._tables.track(scheduler_output)
        if self.lora_config:
            self._lora_slots.track(scheduler_output)
            self._vocabulary.track(scheduler_output)
        return super().execute_model(scheduler_output)

    @last_rank_raises
    def add_lora(self, lora_request: Any) -> Any:
        self._lora_slots.note_load(lora_request)
        file = Path(lora_request.lora_path, WEIGHTS_FILE)
        self._vocabulary.load(lora_request.lora_name, str(file))
        added = super().add_lora(lora_request)
        if self._cpu_kernel:
            self._cpu_kernel.pack(lora_request.lora_int_id)
        return added

    @last_rank_raises
    def remove_lora(self, lora_id: int) -> Any:
        self._vocabulary.drop(self._lora_slots.note_unload(lora_id))
        if self._cpu_kernel:
            self._cpu_kernel.drop(lora_id)
        return super().remove_lora(lora_id)

    @last_rank_raises
    def load_rows(self, kind: str, digest: str, file: str) -> None:
        """A soft prompt, a prefix or an embedding table."""
        (rows,) = load_file(file, backend="pread").values()
        holder = self._holders[Kind(kind)]
        assert holder
        holder.load(digest, rows)

    @last_rank_raises
    def load_inline_prompt(self, digest: str, content: bytes) -> None:
        self._overlay.load(digest, load(content)[ROWS_KEY], takes_slot=False)

    @last_rank_raises
    def drop_rows(self, digest: str) -> None:
        for holder in filter(None, self._holders.values()):
            holder.drop(digest)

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

    @in_lockstep
    @torch.inference_mode()
    def activations(self, fields: dict[str, Any]) -> bytes:
        """Safetensors. Every rank has heads of its own, and the same hidden states."""
        job = Job(**fields)
        prefix = self._prefixes.entries(job.prefix) if job.prefix and self._prefixes else None
        lora = LoRARequest(*job.lora) if job.lora else None
        set_lora = partial(vllm_layers.map_all_tokens, self.model_runner, lora)
        layers = FirstLayers(self.get_model(), self.vllm_config, job, prefix)
        found = layers.run(self._embed(job), set_lora if self.lora_config else lambda _: None)
        is_mine = (key for key in found if not self.rank or key.endswith(Output.ATTENTION_WEIGHTS))
        return save({key: found[key] for key in is_mine})

    def _embed(self, job: Job) -> torch.Tensor:
        virtual = job.virtual_tokens if job.soft_prompt else 0
        ids = torch.tensor([0] * virtual + job.token_ids, device=self.device)
        embeds: torch.Tensor = self.get_model().embed_input_ids(ids)
        if job.table and self._tables:
            self._tables.look_up(job.table, range(len(ids)), ids, embeds)
        if job.lora:
            self._vocabulary.adapt_embeddings([(job.lora[0], range(len(ids)))], ids, embeds)
        if job.soft_prompt:
            self._overlay.apply([Span(job.soft_prompt, 0, virtual, 0)], embeds)
        return embeds

    def _edit_embeddings(self, batch: BatchLayout, ids: torch.Tensor, embeds: torch.Tensor) -> None:
        self._overflow.embeds = embeds
        # In this order, since what changes the embedding must not reach a soft prompt's rows.
        if self._tables:
            self._tables.apply(batch, self._tokens, ids, embeds)
        if self.lora_config:
            self._vocabulary.apply(batch, self._tokens, ids, embeds)
        if self._spans.requests:
            self._overlay.apply(virtual_spans(batch, self._spans.requests), embeds)

    def _make_tables(self, count: int) -> Tables:
        config = self.model_config
        shape = (count, config.get_vocab_size(), config.get_inputs_embeds_size())
        scale = embedding_scale(self.get_model(), shape[1], self.device)
        if scale is None:
            raise StartupError(
                "this model does more than look its tokens up in a table; restart without "
                "--max-embedding-adapters"
            )
        return Tables(torch.empty(shape, dtype=config.dtype, device=self.device), scale)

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

    @property
    def _holders(self) -> dict[Kind, Overlay | Prefixes | Tables | None]:
        return {
            Kind.SOFT_PROMPT: self._overlay,
            Kind.PREFIX: self._prefixes,
            Kind.EMBEDDING: self._tables,
        }
