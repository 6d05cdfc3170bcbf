"""Joins the scales and shifts of LoRAs to vLLM's layers, in the worker process."""

from collections import defaultdict
from typing import Any

import torch
from vllm.lora.layers import RowParallelLinearWithLoRA
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm

from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.worker.lora.layers import offered_parts
from lora_bridge.factors import last_name
from lora_bridge.lora.scaling import ScaledLinear, ScaledNorm, Scaling, Vectors
from lora_bridge.lora.vectors import NORM_MODELS, NORMS, SCALED_INPUTS, ModuleVectors, Role


class Scales:
    def __init__(self, manager: Any, config: Any, device: torch.device) -> None:
        """Make it before the model is compiled. `manager` is vLLM's `LoRAModelManager`."""
        facts, self._parts = config.model_config, list(offered_parts(manager))
        tokens = config.scheduler_config.max_num_batched_tokens
        is_eager = facts.enforce_eager and not config.compilation_config.mode
        self.scaling = scaling = Scaling(manager.lora_slots, tokens, device, is_eager=is_eager)
        self._linears: dict[Any, ScaledLinear] = {}
        for layer, parts in self._parts:
            inputs = layer.input_size if last_name(next(iter(parts))) in SCALED_INPUTS else 0
            scaled = ScaledLinear(scaling, _outputs(layer), inputs, facts.dtype)
            patches.SCALE_LINEAR.around(layer)(scaled.run)
            self._linears[layer] = scaled
        self.norms: dict[str, ScaledNorm] = {}
        is_known = facts.hf_text_config.model_type in NORM_MODELS
        for name, norm in list(manager.model.named_modules()) if is_known else ():
            is_gemmas = isinstance(norm, GemmaRMSNorm)
            is_plain = isinstance(norm, RMSNorm | LayerNorm | torch.nn.LayerNorm)
            if last_name(name) in NORMS and (is_gemmas or is_plain):
                self.norms[name] = ScaledNorm(scaling, norm, neutral_weight=int(not is_gemmas))
                patches.SCALE_NORM.around(norm)(self.norms[name].run)

        @patches.MAP_TOKENS.around(manager)
        def map_and_plan(map_tokens: Any, mapping: Any) -> None:
            map_tokens(mapping)
            scaling.plan(mapping.index_mapping)

    def load(self, lora_id: int, vectors: ModuleVectors) -> None:
        """`vectors` has vLLM's names. It raises unless each has a layer here."""
        by_module: dict[str, dict[Role, torch.Tensor]] = defaultdict(dict)
        for (module, role), values in vectors.items():
            by_module[module][role] = values
        found: dict[Vectors | None, torch.Tensor] = {}
        for name in by_module.keys() & self.norms.keys():
            scaled = self.norms[name]
            for role, values in by_module.pop(name).items():
                if role is Role.WEIGHT:
                    found[scaled.weight] = values - scaled.norm.weight.detach().float().cpu()
                else:
                    found[scaled.shift] = values
        for layer, widths in self._parts:
            given = [by_module.pop(part, {}) for part in widths]
            found |= _for_linear(layer, self._linears[layer], given, list(widths.values()))
        if by_module or None in found:
            raise ValueError(f"this model cannot scale or shift {sorted(by_module)}")
        self.scaling.load(lora_id, {target: values for target, values in found.items() if target})


def _outputs(layer: Any) -> int:
    """With fully sharded LoRAs, a row-parallel layer's `output_slices` is this rank's share."""
    is_row = isinstance(layer, RowParallelLinearWithLoRA)
    return int(layer.base_layer.output_size if is_row else sum(layer.output_slices))


def _for_linear(
    layer: Any, scaled: ScaledLinear, given: list[dict[Role, torch.Tensor]], widths: list[int]
) -> dict[Vectors | None, torch.Tensor]:
    """This rank's share, for the parts of a fused layer side by side."""
    found: dict[Vectors | None, torch.Tensor] = {}
    is_row = isinstance(layer, RowParallelLinearWithLoRA)
    for role, target, idle in ((Role.SCALE, scaled.scale, 1), (Role.SHIFT, scaled.shift, 0)):
        # The ranks' outputs of a row-parallel layer are added up.
        if any(role in part for part in given) and not (is_row and layer.tp_rank and not idle):
            columns = [
                (part[role] - idle if role in part else torch.zeros(width))[:, None]
                for part, width in zip(given, widths, strict=True)
            ]
            if layer.tp_size > 1 and not is_row:
                columns = _own_share(layer, columns)
            found[target] = torch.cat(columns)[:, 0]
    for values in (part[Role.INPUT_SCALE] for part in given if Role.INPUT_SCALE in part):
        first = layer.tp_rank * layer.input_size * is_row
        found[scaled.input_scale] = values[first : first + layer.input_size] - 1
    return found


def _own_share(layer: Any, columns: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each is cut as a B factor would be."""
    if layer.n_slices == 1:
        return [layer.slice_lora_b(columns[0])]
    if len(columns) != layer.n_slices:
        columns = layer.expand_packed_lora(columns, columns)[1]
    return list(layer.slice_lora_b(columns))
