"""LoRA on experts on a CPU: the tokens that have one are computed apart. Needs only torch.

vLLM's kernel runs an expert's two products and its activation in one call, on packed weights, so
nothing can be added in between.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import gelu, silu

from adapter_cpu.lora.factors import FactorPair

Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
# For gate and up, and for down. The first dimension of each factor is the expert.
ExpertFactors = Sequence[FactorPair | None]


def _gated(activate: Callable[[torch.Tensor], torch.Tensor], both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=-1)
    return activate(gate) * up


def _as_in_gpt_oss(both: torch.Tensor) -> torch.Tensor:
    gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# By vLLM's names. These are all that its CPU kernel has.
ACTIVATIONS: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": partial(_gated, silu),
    "gelu": partial(_gated, gelu),
    "gelu_tanh": partial(_gated, partial(gelu, approximate="tanh")),
    "swigluoai": _as_in_gpt_oss,
}


@dataclass(frozen=True)
class PlainExperts:
    """One layer. Each weight is `[experts, outputs, inputs]`, for gate and up and for down."""

    weights: Sequence[torch.Tensor]
    biases: Sequence[torch.Tensor | None]
    activate: Callable[[torch.Tensor], torch.Tensor]
    linear: Linear

    def run(
        self,
        x: torch.Tensor,
        chosen: torch.Tensor,
        shares: torch.Tensor,
        owners: torch.Tensor,
        loras: Mapping[int, ExpertFactors],
    ) -> torch.Tensor:
        """Row i has the LoRA `owners[i]`, and goes to the experts `chosen[i]` with `shares[i]`."""
        total = torch.zeros(x.shape, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            # A router whose logits are NaN may choose anything.
            if not 0 <= expert < len(self.weights[0]):
                continue
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            y, own = x[rows], owners[rows]
            groups = [(loras[each], (own == each).nonzero()[:, 0]) for each in set(own.tolist())]
            y = self._project(1, expert, self.activate(self._project(0, expert, y, groups)), groups)
            total.index_add_(0, rows, y * shares[rows, places, None].float())
        return total.to(x.dtype)

    def _project(
        self,
        at: int,
        expert: int,
        x: torch.Tensor,
        groups: list[tuple[ExpertFactors, torch.Tensor]],
    ) -> torch.Tensor:
        bias = self.biases[at]
        y = self.linear(x, self.weights[at][expert], None if bias is None else bias[expert])
        for lora, rows in groups:
            if factors := lora[at]:
                y.index_add_(0, rows, x[rows] @ factors.a[expert].T @ factors.b[expert].T)
        return y
