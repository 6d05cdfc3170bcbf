"""How a LoRA is described to the kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class FactorPair(NamedTuple):
    """Adds `b @ a` to a weight. a: `[rank, inputs]`; b: `[outputs, rank]`."""

    a: torch.Tensor
    b: torch.Tensor


@dataclass(frozen=True)
class Layer:
    """A linear layer whose output is one part, or several side by side as in a fused QKV."""

    # Parts are numbered through the whole model.
    first_part: int
    inputs: int
    widths: tuple[int, ...]


# A LoRA has one entry for each part of the layers that it adapts.
LayerFactors = Mapping[Layer, Sequence[FactorPair | None]]
