"""vLLM's own LoRA slots: what goes into them, and what they hold."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest

from adapter_commons.sources.peft_layout import WEIGHTS_FILE
from adapter_commons.worker.holder import Tensors
from adapter_commons.worker.slots import SlotReport
from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.messages import engine_room
from adapter_server.bridge.worker.lora.layers import rename_mapper, vllm_name
from adapter_server.bridge.worker.lora.scales import Scales
from lora_bridge.factors import EMBEDDING, HEAD, canonical_factors
from lora_bridge.lora.vectors import Role, has_vectors, split_vectors


class LoraSlots:
    def __init__(self, runner: Any, kernel: Any, scales: Scales | None) -> None:
        """`kernel` is our `FusedPunicaWrapper`, or None if vLLM's kernels run."""
        self._scales = scales
        self._loader, self._kernel, self._config = runner.lora_manager, kernel, runner.vllm_config
        self.manager = manager = self._loader._adapter_manager
        self._digests: dict[int, str] = {}
        # Loaded, and so given a slot, but not yet used by a request.
        self._unused: set[int] = set()
        self._hits = self._misses = self._evictions = 0
        patches.KNOWN_MODULES.set(manager, [*manager.supported_lora_modules, EMBEDDING, HEAD])
        patches.LORA_VOCABULARY.set(self._loader, engine_room(self._config).vocabulary)
        patches.ACTIVATE.around(manager)(self._activate_and_count)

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

    def load(self, request: LoRARequest) -> None:
        self._digests[request.lora_int_id] = request.lora_name
        self._unused.add(request.lora_int_id)
        # vLLM's reader would refuse the vectors.
        if has_vectors(file := str(Path(request.lora_path, WEIGHTS_FILE))):
            self._add_tensors(
                request, load_file(file, backend="pread"), rename_mapper(self.manager)
            )
        else:
            self._add(request)

    def drop(self, lora_id: int) -> str:
        """Returns its digest."""
        self._unused.discard(lora_id)
        self._loader.remove_adapter(lora_id)
        if self._kernel:
            self._kernel.drop(lora_id)
        if self._scales:
            self._scales.scaling.drop(lora_id)
        return self._digests.pop(lora_id, "")

    def load_probe(self, request: LoRARequest, tensors: Tensors) -> str | None:
        """Loads a LoRA of the self-check, and says which layer applies it wrongly, if any does."""
        self._add_tensors(request, tensors, None)
        vectors, wrong = split_vectors(tensors)[1], []
        constants = {
            part: float(factors.b[0, 0] + vectors.get((part, Role.SHIFT), [0])[0])
            for part, factors in canonical_factors(tensors).items()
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

    def track(self, output: Any) -> None:
        """A new request is a hit if its LoRA has a slot, unless it was just loaded for it."""
        for request in output.scheduled_new_reqs:
            if (
                request.lora_request
                and (lora_id := request.lora_request.lora_int_id) in self._digests
            ):
                self._hits += (
                    lora_id in self.manager.lora_index_to_id and lora_id not in self._unused
                )
                self._unused.discard(lora_id)

    def report(self) -> SlotReport:
        digests = filter(None, map(self._digests.get, self.manager.lora_index_to_id))
        return SlotReport(list(digests), self._hits, self._misses, self._evictions)

    def _add_tensors(self, request: LoRARequest, tensors: Tensors, renames: Any) -> None:
        (factors, vectors), lora_id = split_vectors(tensors), request.lora_int_id
        if vectors:
            assert self._scales
            renamed = {(vllm_name(name, renames), role): v for (name, role), v in vectors.items()}
            self._scales.load(lora_id, renamed)
        modules, dtype = canonical_factors(factors), self._config.lora_config.lora_dtype
        rank = max(len(each.a) for each in modules.values())
        peft = PEFTHelper(r=rank, lora_alpha=rank, target_modules=list(modules))
        lora = LoRAModel.from_lora_tensors(
            lora_id, factors, peft, "cpu", dtype, weights_mapper=renames
        )
        with patches.READ_LORA.during(self._loader, lambda *_: lora):
            self._add(request)

    def _add(self, request: LoRARequest) -> None:
        self._loader.add_adapter(request)
        if self._kernel:
            self._kernel.pack(request.lora_int_id)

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
