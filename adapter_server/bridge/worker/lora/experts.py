"""Joins LoRAs on experts to vLLM's layers of experts, in the worker process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.model_manager import LoRAModelManager
from vllm.model_executor.layers.fused_moe import layer as factory

from adapter_commons.identity.checkpoint import LinearShape
from adapter_server.bridge.contract import worker as patches
from lora_bridge.factors import Factors
from lora_bridge.lora.experts import DOWN, GATE_UP, UP


@contextmanager
def experts_unwrapped() -> Iterator[None]:
    """A model that loads meanwhile gets the quickest kernels for its experts, and no slots."""

    def without_lora(make: Any, *args: Any, **kwargs: Any) -> Any:
        return make(*args, **kwargs | {"is_lora_enabled": False})

    def none_for_experts(find: Any, manager: Any, name: str) -> Any:
        return None if name.endswith(".experts") else find(manager, name)

    with (
        patches.EXPERTS_CONFIG.during(factory, without_lora),
        patches.FIND_KERNELS.during(LoRAModelManager, none_for_experts),
    ):
        yield


def expert_shapes(name: str, config: Any) -> dict[str, LinearShape]:
    """For gate and up, and for down. `config` is the layer's `FusedMoEConfig`."""
    width, count = config.hidden_dim_unpadded, config.num_experts
    inner = config.intermediate_size_per_partition_unpadded * config.tp_size
    first, parts = (GATE_UP, 2) if config.is_act_and_mul else (UP, 1)
    return {
        f"{name}.{first}": LinearShape(parts * inner, width, count),
        f"{name}.{DOWN}": LinearShape(width, inner, count),
    }


class Experts:
    """Those that run on vLLM's kernels for LoRA. There are none within `experts_unwrapped`."""

    def __init__(self, manager: Any) -> None:
        self._dtype = manager.lora_config.lora_dtype
        self._layers = {
            name: layer
            for name, layer in manager.modules.items()
            if isinstance(layer, FusedMoEWithLoRA) and _cuts_rightly(layer)
        }
        self._shapes = {n: expert_shapes(n, layer.moe_config) for n, layer in self._layers.items()}

    @property
    def shapes(self) -> dict[str, LinearShape]:
        return {name: shape for each in self._shapes.values() for name, shape in each.items()}

    def load(self, lora_id: int, factors: Mapping[str, Factors]) -> dict[str, Any]:
        """Returns what vLLM's `LoRAModel` must hold of them, by layer."""
        packed = {}
        for name, layer in self._layers.items():
            if factors.keys() & self._shapes[name].keys():
                both = (factors.get(key) or _idle(s) for key, s in self._shapes[name].items())
                packed[name] = self._packed(name, layer, *both)
        return packed

    def drop(self, lora_id: int) -> None:
        """vLLM holds them with the rest of the LoRA."""

    def _packed(self, name: str, layer: Any, first: Factors, down: Factors) -> Any:
        parts, own = [first, down], slice(None)
        if not isinstance(layer, FusedMoE3DWithLoRA):
            halves = first.b.chunk(2, dim=1) if layer.moe_config.is_act_and_mul else [first.b] * 2
            parts = [Factors(first.a, halves[0]), down, Factors(first.a, halves[1])]
        if layer.use_ep:
            count = layer.local_num_experts
            own = slice(layer.ep_rank * count, (layer.ep_rank + 1) * count)
        a = [part.a[own].to(self._dtype).contiguous() for part in parts]
        b = [part.b[own].to(self._dtype).contiguous() for part in parts]
        return PackedLoRALayerWeights(name, 1, [1] * len(parts), a, b)


def _idle(shape: LinearShape) -> Factors:
    count = shape.experts
    return Factors(torch.zeros(count, 1, shape.inputs), torch.zeros(count, shape.outputs, 1))


def _cuts_rightly(layer: Any) -> bool:
    """vLLM 0.32 cuts a rank's share of the factors by the padded width, and the weights not."""
    config = layer.moe_config
    unpadded = config.intermediate_size_per_partition_unpadded
    is_plain = config.tp_size == 1 or config.intermediate_size_per_partition == unpadded
    is_even = not layer.use_ep or config.num_experts % config.ep_size == 0
    return bool(is_even and (is_plain or hasattr(layer, "_tp_shard_size")))
