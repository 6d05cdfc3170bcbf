"""Puts our kernel in the place of vLLM's CPU one, in the worker process.

vLLM still picks the layers and keeps track of slots, but its slots stay empty.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.lora import model_manager
from vllm.lora.layers import base_linear
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear

from adapter_commons.errors import StartupError
from adapter_cpu.lora.factors import FactorPair, Layer, LayerFactors
from adapter_server.bridge.contract import cpu as patches
from adapter_server.bridge.worker.cpu.packing import is_packed

# The modules whose classes lay a LoRA out as `_parts` does.
_PLAIN_LAYERS = (".base_linear", ".column_parallel_linear")


@contextmanager
def empty_slots() -> Iterator[None]:
    """Meanwhile, vLLM wraps linear layers without setting memory aside for their factors."""

    def wrap_without_slots(wrap: Any, layer: Any, slots: int, *args: Any) -> Any:
        return wrap(layer, 0 if isinstance(layer, LinearBase) else slots, *args)

    with (
        patches.WRAP_LAYER.during(model_manager, wrap_without_slots),
        patches.LORA_DEVICE.during(base_linear, lambda *_: torch.device("cpu")),
    ):
        yield


class OwnPunicaWrapper(PunicaWrapperCPU):
    def __init__(self, manager: Any, kernel: Any) -> None:
        """Takes over the layers of a `LoRAModelManager` that was made within `empty_slots`.

        `kernel` is a `Kernel` or a `PlainKernel`.
        """
        super().__init__(manager.max_num_batched_tokens, manager.max_num_seqs, "cpu")
        self._manager, self._dtype = manager, manager.lora_config.lora_dtype
        self.kernel = kernel
        # Each in the form that the kernel takes.
        self._loras: dict[int, Any] = {}
        # By the identity of the wrapper's `lora_a_stacked`, which is all that a call tells of it.
        self._layers: dict[int, Layer] = {}
        self._parts = 0
        patches.KERNELS.set(manager, dict.fromkeys(manager.punica_wrapper_mapping, self))
        for wrapper in manager.modules.values():
            wrapper.set_mapping(self)
            if isinstance(wrapper, BaseLinearLayerWithLoRA):
                self._take_over(wrapper)
        self._dummy = self.hold({})

    def hold(self, factors: LayerFactors) -> Any:
        return self.kernel.hold(factors, self._parts)

    def pack(self, lora_id: int) -> None:
        """Call it once vLLM has read the LoRA. vLLM's copy of the weights is freed."""
        weights = self._manager.get_adapter(lora_id).loras
        factors = {
            self._layers[id(wrapper.lora_a_stacked)]: _parts(wrapper, weights[name])
            for name, wrapper in self._manager.modules.items()
            if name in weights
        }
        self._loras[lora_id] = self.hold(factors)
        weights.clear()

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers.values())

    def packed(self, lora_id: int) -> Any:
        return self._loras[lora_id]

    def drop(self, lora_id: int) -> None:
        self._loras.pop(lora_id, None)

    def update_metadata(self, mapping: Any, slot_ids: list[int | None], *args: Any) -> None:
        super().update_metadata(mapping, slot_ids, *args)
        # Only vLLM's warm-up makes LoRAs that were never packed.
        loras = {lora_id: self._loras.get(lora_id, self._dummy) for lora_id in slot_ids if lora_id}
        self.kernel.plan(mapping.index_mapping, loras)

    def add_lora_linear(
        self, y: torch.Tensor, x: torch.Tensor, lora_a_stacked: object, *_: Any, **__: Any
    ) -> None:
        self.kernel.add(y, x, self._layers[id(lora_a_stacked)])

    def parts_of(self, wrapper: Any) -> range:
        layer = self._layers[id(wrapper.lora_a_stacked)]
        return range(layer.first_part, layer.first_part + len(layer.widths))

    def _take_over(self, wrapper: Any) -> None:
        if not type(wrapper).set_lora.__module__.endswith(_PLAIN_LAYERS):
            raise StartupError(
                f"the CPU kernel cannot run {type(wrapper).__name__}; restart with --no-enable-lora"
            )
        inputs, widths = wrapper.lora_a_stacked[0].shape[-1], tuple(wrapper.output_slices)
        self._layers[id(wrapper.lora_a_stacked)] = layer = Layer(self._parts, inputs, widths)
        self._parts += len(widths)
        for patch in (patches.FILL_SLOT, patches.CLEAR_SLOT):
            patch.set(wrapper, lambda *_: None)
        if self._dtype != torch.float32 and _takes_float32(wrapper.base_layer):
            patches.ROUND_ONCE.around(wrapper)(partial(self._round_once, layer))

    def _round_once(self, layer: Layer, apply: Any, x: torch.Tensor, bias: Any = None) -> Any:
        """The product, the LoRA and DoRA's scale all stay in float32."""
        if not self.kernel.changes(layer):
            return apply(x, bias)
        return apply(x.float(), bias).to(x.dtype)


def _takes_float32(linear: Any) -> bool:
    """Our own product does, and answers in the dtype that it was given."""
    is_usual = type(linear).forward in (ColumnParallelLinear.forward, RowParallelLinear.forward)
    return is_usual and is_packed(linear)


def _parts(wrapper: Any, weights: Any) -> list[FactorPair | None]:
    """This rank's share of each part, as the wrapper's own `set_lora` would store it."""
    a, b = weights.lora_a, weights.lora_b
    if wrapper.n_slices > 1 and not isinstance(b, list):
        a, b = [a], [b]
    if isinstance(b, list) and len(b) != wrapper.n_slices:
        a, b = wrapper.expand_packed_lora(a, b)
    if wrapper.tp_size > 1:
        a, b = wrapper.slice_lora_a(a), wrapper.slice_lora_b(b)
    pairs = zip(a, b, strict=True) if isinstance(b, list) else [(a, b)]
    return [None if part_b is None else FactorPair(part_a, part_b) for part_a, part_b in pairs]
