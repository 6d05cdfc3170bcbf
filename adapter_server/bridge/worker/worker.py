"""vLLM's worker, with a holder for each kind of adapter.

The public methods that vLLM's worker lacks are called by RPC, between steps.
"""

from contextlib import ExitStack, nullcontext
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
from safetensors.torch import load, load_file, save
from vllm.config import set_current_vllm_config
from vllm.lora.request import LoRARequest

from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import Kind
from adapter_commons.sources.peft_layout import WEIGHTS_FILE
from adapter_commons.worker.step import Segment, Step
from adapter_server.activations.query import Job, Output
from adapter_server.bridge import messages
from adapter_server.bridge.blocks import clear_new_blocks
from adapter_server.bridge.cache_shape import has_layer_embeddings
from adapter_server.bridge.engine_log import watch_vllm_log
from adapter_server.bridge.temperatures import allow_high_temperatures
from adapter_server.bridge.worker import v2
from adapter_server.bridge.worker.activations import FirstLayers
from adapter_server.bridge.worker.backend import PlatformWorker, backend_for
from adapter_server.bridge.worker.base_layers import match_transformers, too_few_positions
from adapter_server.bridge.worker.drafts import (
    allow_a_narrower_draft,
    draft_added_tokens_as_the_last,
)
from adapter_server.bridge.worker.head import Head
from adapter_server.bridge.worker.images import count_positions_like_peft
from adapter_server.bridge.worker.layer_embeddings import LayerEmbeddings
from adapter_server.bridge.worker.lora.loaded import LoadedLoras
from adapter_server.bridge.worker.lora.setup import attach_loras, loading_with_lora
from adapter_server.bridge.worker.overflow import OverflowWatch
from adapter_server.bridge.worker.pooler import Pooler, with_vectors
from adapter_server.bridge.worker.prefixes import PrefixLayers
from adapter_server.bridge.worker.ranks import in_lockstep, last_rank_raises
from adapter_server.bridge.worker.site import describe_site, embed_added_tokens_as_the_last
from adapter_server.bridge.worker.steps import StepReader
from adapter_server.bridge.worker.towers import Towers
from adapter_server.bridge.worker.unread_weights import noting_unread_weights
from adapter_server.bridge.worker.v1 import runner as v1
from adapter_server.kinds import KINDS
from adapter_server.log import log_events
from adapter_server.proof.layers import recording
from lora_bridge.factors import is_linear_only, is_vision
from lora_bridge.lora.vocabulary import VocabularyLoras, end_shapes
from prompt_adapter.prefix.writer import PrefixWriter
from prompt_adapter.soft.overlay import Overlay


class AdapterWorker(PlatformWorker):
    # The first exists only with LoRA, and the second only with prefixes.
    _loras: LoadedLoras
    _prefix_layers: PrefixLayers
    _head: Head | None = None
    _towers: Towers | None = None
    _layer_embeddings: LayerEmbeddings | None = None

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # With this, a runner embeds each step's tokens into a buffer before it calls the model.
        # It is set here and not by flag, so that the `prompt_embeds` field stays closed.
        vllm_config.model_config.enable_prompt_embeds = True
        messages.widen(vllm_config)
        allow_a_narrower_draft()
        log_events()
        watch_vllm_log()
        clear_new_blocks()
        allow_high_temperatures()
        self._overflow, self._pooler = OverflowWatch(), Pooler()
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        runner, config = self.model_runner, self.vllm_config
        self._hooks = v2 if hasattr(runner, "req_states") else v1
        if not getattr(
            runner, "uses_inputs_embeds" if self._hooks is v2 else "enable_prompt_embeds", 0
        ):
            raise StartupError(
                f"vLLM's {type(runner).__name__} has no prompt embeds, which soft prompts need; "
                "use an engine that docs/install.md lists"
            )
        self._backend = backend = backend_for(runner)
        with (
            noting_unread_weights(config) as self._unread,
            backend.loading(),
            loading_with_lora(runner) if self.lora_config else nullcontext(),
        ):
            super().load_model(*args, **kwargs)
        model, room = self.get_model(), messages.engine_room(config)
        match_transformers(model, self.model_config)
        if room.extra_tokens:
            embed_added_tokens_as_the_last(model, room.vocabulary)
            if draft := self.get_draft_model():
                draft_added_tokens_as_the_last(draft)
        if self.model_config.uses_mrope:
            count_positions_like_peft(model)
        if has_layer_embeddings(self.model_config):
            self._layer_embeddings = LayerEmbeddings(model, config)
        backend.loaded(model)
        with set_current_vllm_config(config):
            if loras := attach_loras(runner, backend) if self.lora_config else None:
                self._loras = loras
            self._site = describe_site(model, config, backend, loras)
            holders = {
                Kind(kind): KINDS[Kind(kind)].hold(self._site, *slots)
                for kind, slots in config.additional_config[messages.SLOTS_KEY].items()
            }
        self._holders = dict(sorted(holders.items(), key=lambda item: item[1].order))
        if self._site.adapts_head:
            self._head = Head(model, config, self._site, self._holders)
        if room.adapts_towers:
            self._towers = Towers(model, backend.quickest_dtype)
            self._hooks.encode_in_turn(runner, self._towers)
        self._steps = StepReader(self._holders)
        self._hooks.attach(runner, self._steps, self._edit_batch, self._head)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        """Only vLLM's dev mode calls it."""
        if self._backend.has_packed_weights:
            raise RuntimeError("this CPU holds the weights packed; restart on the new ones")
        super().reload_weights(*args, **kwargs)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self._backend.warmed_up(self._loras if self.lora_config else None)
        # Only now, since the warm-up's made-up rows would look broken.
        self._hooks.report_overflows(self.model_runner, self._overflow)
        # The kernels for experts and for latent attention read each token's mapping even so.
        if self.lora_config and not (self.model_config.is_moe or self.model_config.use_mla):
            self._loras.skip_idle_mappings()
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        self._steps.track(scheduler_output)
        self._pooler.track(scheduler_output)
        self._backend.track(scheduler_output)
        if self.lora_config:
            self._loras.track(scheduler_output)
        if self._towers:
            self._towers.track(scheduler_output)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.model_runner.execute_model_state
        sums = self._pooler.pool(state.hidden_states) if state and self._pooler.rows else {}
        output = super().sample_tokens(grammar_output)
        return with_vectors(output, sums) if sums else output

    @last_rank_raises
    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._read_lora(lora_request)
        return True

    def packed_form(self) -> str | None:
        return files.form() if (files := self._backend.packed_files) else None

    @last_rank_raises
    def add_packed_lora(self, file: str, *fields: Any) -> None:
        self._backend.packed_files.read(LoRARequest(*fields), Path(file))

    @last_rank_raises
    def add_and_pack_lora(self, file: str, *fields: Any) -> None:
        if is_linear_only(self._read_lora(request := LoRARequest(*fields))):
            self._backend.packed_files.write(request, Path(file))

    @last_rank_raises
    def remove_lora(self, lora_id: int) -> bool:
        self._vocabulary.drop(digest := self._loras.drop(lora_id))
        if self._towers:
            self._towers.drop(digest)
        self._backend.forget(digest)
        return True

    @last_rank_raises
    def load_adapter(self, kind: str, digest: str, file: str) -> None:
        """Loads an adapter of any kind that vLLM itself knows nothing of."""
        self._holders[Kind(kind)].load(digest, load_file(file, backend="pread"))

    @last_rank_raises
    def load_inline_prompt(self, digest: str, content: bytes) -> None:
        overlay = cast(Overlay, self._holders[Kind.SOFT_PROMPT])
        overlay.load(digest, load(content), takes_slot=False)

    @last_rank_raises
    def drop_adapter(self, digest: str) -> None:
        for holder in self._holders.values():
            holder.drop(digest)
        self._backend.forget(digest)

    def unread_weights(self) -> list[str]:
        return sorted(self._unread)

    def backend_summary(self) -> str | None:
        return self._backend.summary()

    def model_problem(self) -> str | None:
        return too_few_positions(self.get_model(), self.model_config.max_model_len)

    def record_layers(self) -> None:
        """Until `recorded_layers`, steps run module by module. The first one's rows are kept."""
        model, self._recording = self.get_model(), ExitStack()
        for module in (each for each in model.modules() if hasattr(each, "do_not_compile")):
            self._recording.enter_context(patch.object(module, "do_not_compile", True))
        self._recording.enter_context(self._backend.through_modules())
        self._recorded = self._recording.enter_context(recording(model))

    def recorded_layers(self) -> bytes:
        """Returns the recorded rows as safetensors."""
        self._recording.close()
        return save({name: rows.contiguous() for name, rows in self._recorded.items()})

    def connect_prefixes(self) -> str | None:
        """Returns any problem. The self-check of prefixes must follow."""
        writer = cast(PrefixWriter, self._holders[Kind.PREFIX])
        self._prefix_layers = PrefixLayers(self.get_model(), self.vllm_config, writer)
        return self._prefix_layers.problem

    @torch.inference_mode()
    def load_probe(
        self, kind: str, number: int, digest: str, lora_id: int, *tokens: list[int]
    ) -> tuple[bool, str | None]:
        """Makes one of a kind's probes. Returns whether this model takes it, and any problem."""
        if kind == Kind.PREFIX:
            return True, self._prefix_layers.load_recorded(digest, len(tokens[0]))
        if tensors := KINDS[Kind(kind)].probes[number].make(self._site, *tokens):
            self._holders[Kind(kind)].load(digest, tensors)
            if kind == Kind.LORA:
                return True, self._loras.load_probe(LoRARequest(digest, lora_id, digest), tensors)
        return bool(tensors), None

    def adaptable_lora_shapes(self, modules: list[str]) -> dict[str, tuple[int, ...]]:
        shapes = end_shapes(self._site)
        if self.lora_config:
            shapes = self._loras.layout.adaptable(modules, shapes)
        if self._towers:
            shapes |= self._towers.adaptable(modules)
        return {module: astuple(shape) for module, shape in shapes.items()}

    def slot_reports(self) -> dict[str, dict[str, Any]]:
        return {
            kind.value: asdict((self._loras if kind is Kind.LORA else holder).report())
            for kind, holder in self._holders.items()
        }

    @in_lockstep
    @torch.inference_mode()
    def activations(self, fields: dict[str, Any]) -> bytes:
        """Returns safetensors. Every rank has heads of its own, and the same hidden states."""
        job, prefix = Job(**fields), None
        stamps = messages.read(job.stamps)
        if stamp := stamps.get(Kind.PREFIX):
            prefix = cast(PrefixWriter, self._holders[Kind.PREFIX]).host[stamp.digest]

        def set_lora(positions: range) -> None:
            if self.lora_config:
                start = stamps[Kind.LORA].start if job.lora else 0
                uses_it = [position >= start for position in positions]
                self._loras.map_tokens(job.lora and LoRARequest(*job.lora), uses_it)

        embeds = self._embed(job, 0 if stamp else job.virtual_tokens)
        found = FirstLayers(self.get_model(), self.vllm_config, job, prefix).run(embeds, set_lora)
        is_mine = (key for key in found if not self.rank or key.endswith(Output.ATTENTION_WEIGHTS))
        return save({key: found[key] for key in is_mine})

    def _read_lora(self, request: LoRARequest) -> dict[str, torch.Tensor]:
        tensors = load_file(Path(request.lora_path, WEIGHTS_FILE), backend="pread")
        text = {key: values for key, values in tensors.items() if not is_vision(key)}
        self._loras.load(request, text)
        self._vocabulary.load(request.lora_name, text)
        if self._towers and (vision := {key: tensors[key] for key in tensors if key not in text}):
            self._towers.load(request.lora_name, vision)
        return tensors

    def _embed(self, job: Job, placeholders: int) -> torch.Tensor:
        ids = [0] * placeholders + job.token_ids
        segment, embeds = Segment(messages.read(job.stamps), range(len(ids))), self._site.embed(ids)
        self._edit(Step([segment], torch.tensor(ids, device=self.device), embeds))
        return embeds

    def _edit_batch(self, *batch: Any) -> None:
        step = self._steps.step(*batch)
        if self.lora_config:
            self._loras.wait_for_invocations(step)
        self._pooler.plan(*batch[:3])
        self._backend.plan(step, batch, self._pooler.rows.values())
        if self._head:
            self._head.step = step
        self._edit(step)
        if self._layer_embeddings:
            self._layer_embeddings.fill(step)
        self._overflow.note(step.embeds)

    def _edit(self, step: Step) -> None:
        for holder in self._holders.values() if step.segments else ():
            holder.apply(step)

    @property
    def _vocabulary(self) -> VocabularyLoras:
        return cast(VocabularyLoras, self._holders[Kind.LORA])
