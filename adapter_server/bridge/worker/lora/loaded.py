"""The LoRAs that a worker has loaded, and which of them have one of vLLM's slots."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.device_slots import SlotReport
from adapter_commons.worker.holder import Tensors
from adapter_commons.worker.step import Step
from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.worker.lora.layout import Layout
from adapter_server.bridge.worker.lora.scales import Scales
from lora_bridge.factors import EMBEDDING, HEAD, Factors, canonical_factors, last_name
from lora_bridge.lora.vectors import ModuleVectors, Role, vectors_in


class LoadedLoras:
    def __init__(self, runner: Any, wrapper: Any, scales: Scales | None, experts: Any) -> None:
        """`wrapper` is our `OwnPunicaWrapper`, or None if vLLM's kernels run.

        `experts` is an `Experts` or a `CpuExperts`.
        """
        self.scales, self.experts = scales, experts
        self._loader, self.wrapper, self._config = runner.lora_manager, wrapper, runner.vllm_config
        self.manager = manager = self._loader._adapter_manager
        self._digests: dict[int, str] = {}
        # Loaded, and so given a slot, but not yet used by a request.
        self._unused: set[int] = set()
        self._hits = self._misses = self._evictions = 0
        self.layout = Layout(manager, experts.shapes)
        patches.ACTIVATE.around(manager)(self._activate_and_count)

    @property
    def is_scaling(self) -> bool:
        """Whether an adapter of this step has vectors."""
        return bool(self.scales and self.scales.scaling.active)

    def skip_idle_mappings(self) -> None:
        """Once the kernels know that no token has a LoRA, that holds for a batch of any shape."""
        was_idle = False

        @patches.MAP_TOKENS.around(self.manager)
        def map_unless_idle(map_tokens: Any, mapping: Any) -> None:
            nonlocal was_idle
            is_idle = not any(mapping.index_mapping)
            if not (is_idle and was_idle):
                map_tokens(mapping)
            was_idle = is_idle

    def load(self, request: LoRARequest, tensors: Tensors) -> None:
        self._digests[request.lora_int_id] = request.lora_name
        self._unused.add(request.lora_int_id)
        self._add(request, *self.layout.arrange(tensors))

    def drop(self, lora_id: int) -> str:
        """Returns the LoRA's digest."""
        self._unused.discard(lora_id)
        self._loader.remove_adapter(lora_id)
        self.experts.drop(lora_id)
        if self.wrapper:
            self.wrapper.drop(lora_id)
        if self.scales:
            self.scales.scaling.drop(lora_id)
        return self._digests.pop(lora_id, "")

    def load_probe(self, request: LoRARequest, tensors: Tensors) -> str | None:
        """Loads a LoRA of the self-check, and says which layer applies it wrongly, if any does."""
        found = canonical_factors(tensors).items()
        inner = {name: each for name, each in found if last_name(name) not in (EMBEDDING, HEAD)}
        vectors, wrong = vectors_in(tensors), []
        self._add(request, inner, vectors)
        constants = {
            part: float(factors.b[0, 0] + vectors.get((part, Role.SHIFT), [0])[0])
            for part, factors in inner.items()
            if not factors.shape.experts
        }
        for name, layer in self.manager.modules.items():
            parts = self.manager.packed_modules.get(name, [name])
            added = [constants.get(part, 0) for part in parts]
            if any(added) and not self._adds(request, layer, added):
                wrong.append(name)
        return f"the layer {wrong[0]} applies a LoRA wrongly" if wrong else None

    def map_tokens(self, request: LoRARequest | None, uses_it: list[bool]) -> None:
        """For a pass outside any step. Each step sets its own mapping."""
        lora_id = request.lora_int_id if request else 0
        mapping = LoRAMapping(tuple(lora_id * on for on in uses_it), (lora_id,), is_prefill=True)
        self._loader.set_active_adapters({request} if request else set(), mapping)

    def wait_for_invocations(self, step: Step) -> None:
        """Takes the rows before an activated LoRA's start out of the mapping that vLLM has set."""
        lengths = ((s.rows, len(s.rows_of(Kind.LORA))) for _, s in step.of(Kind.LORA))
        if early := [rows[: len(rows) - active] for rows, active in lengths if active < len(rows)]:
            mapping = self.manager._last_mapping
            ids = list(mapping.index_mapping)
            for rows in early:
                ids[rows.start : rows.stop] = [0] * len(rows)
            self.manager.set_adapter_mapping(replace(mapping, index_mapping=tuple(ids)))

    def track(self, output: Any) -> None:
        """A new request is a hit if its LoRA has a slot, unless it was just loaded for it."""
        slots = self.manager.lora_index_to_id
        for request in output.scheduled_new_reqs:
            if (lora := request.lora_request) and (lora_id := lora.lora_int_id) in self._digests:
                self._hits += lora_id in slots and lora_id not in self._unused
                self._unused.discard(lora_id)

    def report(self) -> SlotReport:
        digests = filter(None, map(self._digests.get, self.manager.lora_index_to_id))
        return SlotReport(list(digests), self._hits, self._misses, self._evictions)

    def _add(
        self, request: LoRARequest, factors: Mapping[str, Factors], vectors: ModuleVectors
    ) -> None:
        """The factors and the vectors have vLLM's names."""
        # Our kernel rounds the factors as it packs them.
        dtype = torch.float32 if self.wrapper else self._config.lora_config.lora_dtype
        lora_id = request.lora_int_id
        if vectors:
            assert self.scales
            self.scales.load(lora_id, vectors)
        linear = {name: each for name, each in factors.items() if not each.shape.experts}
        # vLLM takes no LoRA without factors, and passes over those of a layer that it lacks.
        linear = linear or {"no_layer": Factors(torch.zeros(1, 1), torch.zeros(1, 1))}
        tensors: dict[str, torch.Tensor] = {}
        for name, each in linear.items():
            tensors |= each.keyed(name)
        rank = max(each.rank for each in linear.values())
        peft = PEFTHelper(r=rank, lora_alpha=rank, target_modules=list(linear))
        lora = LoRAModel.from_lora_tensors(lora_id, tensors, peft, "cpu", dtype)
        lora.loras |= self.experts.load(lora_id, factors)
        with patches.READ_LORA.during(self._loader, lambda *_: lora):
            self._loader.add_adapter(request)
        if self.wrapper:
            self.wrapper.pack(lora_id)

    def _adds(self, request: LoRARequest, layer: Any, added: list[float]) -> bool:
        """Whether, of two rows of ones, only the one with the LoRA gets `added` on its parts."""
        like = layer.lora_a_stacked[0]
        width = getattr(layer.base_layer, "input_size_per_partition", layer.input_size)
        if not getattr(layer.base_layer, "input_is_parallel", True):
            width = layer.base_layer.input_size
        rows = []
        for uses_it in ([False, False], [True, False]):
            self.map_tokens(request, uses_it)
            with set_forward_context(None, self._config, skip_compiled=True):
                output = layer(like.new_ones(2, width))
            rows.append((output[0] if isinstance(output, tuple) else output).float().cpu())
        widths = list(layer.output_slices) if len(added) > 1 else [rows[0].shape[-1]]
        is_partial = layer.tp_size > 1 and not getattr(layer.base_layer, "reduce_results", True)
        # These keep their outputs in a layout of their own.
        if is_partial or len(widths) != len(added) or sum(widths) != rows[0].shape[-1]:
            return True
        expected = rows[0].clone()
        expected[0] += torch.tensor(added).repeat_interleave(torch.tensor(widths))
        return torch.allclose(rows[1], expected, rtol=0.03, atol=0.1)

    def _activate_and_count(self, activate: Any, lora_id: int) -> bool:
        was_full = None not in self.manager.lora_index_to_id
        refilled: bool = activate(lora_id)
        # Those of vLLM's warm-up and of the self-check have no digest.
        if refilled and lora_id in self._digests:
            self._misses += 1
            self._evictions += was_full
        return refilled
