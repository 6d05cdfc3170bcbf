"""How a worker keeps the adapters of one kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from adapter_commons.identity.base_model import CacheShape
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.worker.slots import SlotReport
from adapter_commons.worker.step import Step

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Site:
    """The model, as one worker runs it."""

    device: torch.device
    dtype: torch.dtype
    vocabulary: int
    width: int
    cache_shape: CacheShape
    # This rank's key-value heads. With more ranks than heads, neighbours share one.
    own_heads: slice
    # Gives the input embeddings of tokens.
    embed: Callable[[list[int]], torch.Tensor]
    # What the model multiplies its table's rows by, as Gemma does. None if it does more.
    embedding_scale: float | None
    # Whether `Segment.sampled` is known, which an adapter of the head needs.
    adapts_head: bool
    # One of each sort of linear layer that takes a LoRA.
    linear_layers: Mapping[str, LinearShape]

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


class Holder(ABC):
    """The API process decides what it holds. Only `apply` runs inside a step, and must not fail."""

    # Lower ones edit a step first.
    order = 0

    @abstractmethod
    def load(self, digest: str, tensors: Tensors) -> None: ...

    @abstractmethod
    def drop(self, digest: str) -> None:
        """No request uses it. It may never have been loaded."""

    def needs_steps(self, digest: str) -> bool:
        """Whether `apply` must see the requests of this adapter."""
        return True

    def apply(self, step: Step) -> None:  # noqa: B027
        """Edits `step.embeds` in place, without waiting for the device."""

    def report(self) -> SlotReport:
        return SlotReport([])
