"""Scales and shifts each token's row of a layer by its adapter's vectors. Needs only torch.

DoRA, IA3, saved biases and saved norms all come down to this. A layer reads only buffers that stay
in place, so it compiles and is captured. Row 0 of each stays zero, for all other tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch

from adapter_commons.worker.device_slots import SlotTable, device_indices, host_copy


class Vectors:
    """One for each slot. They are differences from what the base model does."""

    def __init__(self, owner: "Scaling", width: int, dtype: torch.dtype) -> None:
        self._rows, self._shape = owner.rows, (owner.slots + 1, width)
        self.values = torch.zeros(0, dtype=dtype, device=owner.rows.device)
        # A step that is not compiled leaves out what none of its adapters has.
        self.is_needed = not owner.is_eager
        # A GPU must know its free memory before it sizes the KV cache.
        if self.is_needed or not self.values.is_cpu:
            self.allocate()

    def allocate(self) -> None:
        if not len(self.values):
            self.values = self.values.new_zeros(self._shape)

    def like(self, x: torch.Tensor) -> torch.Tensor:
        """The Transformers backend puts a batch dimension in front of the tokens."""
        tokens = x.flatten(0, -2).shape[0]
        return self.values.index_select(0, self._rows[:tokens]).view(x.shape)


class Scaling:
    """Tells all `Vectors` of a model which adapter each token of a step has."""

    def __init__(self, slots: int, tokens: int, device: torch.device, *, is_eager: bool) -> None:
        """A step has at most `slots` adapters, and `tokens` rows with its padding."""
        self.slots, self.is_eager = slots, is_eager
        self.rows = torch.zeros(tokens, dtype=torch.int64, device=device)
        self._table = SlotTable(slots)
        self._host: dict[int, dict[Vectors, torch.Tensor]] = {}
        # What each slot has filled, and the adapters of the last step.
        self._filled: list[list[Vectors]] = [[] for _ in range(slots)]
        self.active: set[int] = set()
        self._needed: set[Vectors] = set()

    def load(self, lora_id: int, vectors: Mapping[Vectors, torch.Tensor]) -> None:
        for target in vectors:
            target.allocate()
        self._host[lora_id] = {
            target: host_copy(values, target.values.dtype, self.rows.device)
            for target, values in vectors.items()
        }

    def drop(self, lora_id: int) -> None:
        self._host.pop(lora_id, None)
        self._table.release(str(lora_id))

    def plan(self, lora_ids: Sequence[int]) -> None:
        """Row i of the next step has the LoRA `lora_ids[i]`. It does not wait for the device."""
        active = self._host.keys() & lora_ids if self._host else set()
        if active or self.active:
            row_of = {lora_id: self._slot(lora_id) + 1 for lora_id in active}
            rows = device_indices([row_of.get(each, 0) for each in lora_ids], self.rows.device)
            self.rows.zero_()[: len(rows)] = rows
        if self.is_eager and active != self.active:
            needed = {target for lora_id in active for target in self._host[lora_id]}
            for target in needed ^ self._needed:
                target.is_needed = target in needed
            self._needed = needed
        self.active = active

    def _slot(self, lora_id: int) -> int:
        slot, is_filled = self._table.acquire(str(lora_id))
        if not is_filled:
            own = self._host[lora_id]
            for target in self._filled[slot] - own.keys():
                target.values[slot + 1].zero_()
            for target, values in own.items():
                target.values[slot + 1].copy_(values, non_blocking=True)
            self._filled[slot] = list(own)
        return slot


class ScaledLinear:
    """`(1 + scale) * f((1 + input_scale) * x) + bias + shift`, where `f` has no bias."""

    def __init__(self, owner: Scaling, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        """`inputs` is 0 for a layer whose input is never scaled."""
        self.scale, self.shift = Vectors(owner, outputs, dtype), Vectors(owner, outputs, dtype)
        self.input_scale = Vectors(owner, inputs, dtype) if inputs else None

    def run(self, layer: Callable[..., torch.Tensor], x: torch.Tensor, bias: Any = None) -> Any:
        """`layer` adds `bias`, if there is one."""
        if self.input_scale is not None and self.input_scale.is_needed:
            x = x.addcmul(x, self.input_scale.like(x))
        y = layer(x, bias)
        if self.scale.is_needed:
            y = y.addcmul_(y if bias is None else y - bias, self.scale.like(y))
        return y.add_(self.shift.like(y)) if self.shift.is_needed else y


class ScaledNorm:
    """Normalises with a neutral copy of the norm, and then applies each token's weight and bias."""

    def __init__(self, owner: Scaling, norm: Any, neutral_weight: int) -> None:
        """Gemma's norms add 1 to their weight, so there the neutral one is 0."""
        self.norm, self._offset, self._neutral = norm, 1 - neutral_weight, deepcopy(norm)
        self._neutral.weight.data.fill_(neutral_weight)
        self.weight, self.shift = Vectors(owner, len(norm.weight), torch.float32), None
        if getattr(norm, "bias", None) is not None:
            self._neutral.bias.data.zero_()
            self.shift = Vectors(owner, len(norm.weight), torch.float32)

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        has_shift = self.shift is not None and self.shift.is_needed
        if not (self.weight.is_needed or has_shift):
            return forward(*args, **kwargs)
        result = self._neutral(*args, **kwargs)
        plain = result[0] if isinstance(result, tuple) else result
        weight = self.norm.weight.float() + self._offset
        y = plain * (weight + self.weight.like(plain) if self.weight.is_needed else weight)
        if self.shift is not None:
            y = y + (self.norm.bias + self.shift.like(plain) if has_shift else self.norm.bias)
        y = y.to(plain.dtype)
        return (y, *result[1:]) if isinstance(result, tuple) else y
