"""What `kernel.py` does, in plain torch. It runs with `--cpu-kernels off`.

vLLM's own CPU kernel is no choice for that. It gives a token without a LoRA the one in the last
slot, and it copies the factors for every token, so that a long prompt can use up the memory.
"""

from collections.abc import Mapping, Sequence

import torch

from adapter_cpu.lora.factors import FactorPair, Layer, LayerFactors


class PlainKernel:
    """Its methods mean what those of `Kernel` do."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.plan([], {})

    def hold(self, factors: LayerFactors, parts: int) -> LayerFactors:
        return {
            layer: [pair and FactorPair(*(f.to(self._dtype) for f in pair)) for pair in pairs]
            for layer, pairs in factors.items()
        }

    def plan(self, token_ids: Sequence[int], loras: Mapping[int, LayerFactors]) -> None:
        ids, present = torch.tensor(token_ids), loras.keys() & token_ids
        self._groups = [(loras[each], (ids == each).nonzero()[:, 0]) for each in present]

    def add(self, y: torch.Tensor, x: torch.Tensor, layer: Layer) -> None:
        for lora, rows in self._groups:
            parts = torch.split(y, list(layer.widths), dim=1)
            for pair, part in zip(lora.get(layer, ()), parts, strict=False):
                if pair:
                    added = x[rows].float() @ pair.a.float().T @ pair.b.float().T
                    part[rows] = (part[rows] + added).to(y.dtype)
