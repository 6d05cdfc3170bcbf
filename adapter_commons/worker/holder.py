"""How a worker keeps the adapters of one kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from adapter_commons.identity.base_model import CacheShape
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.worker.device_slots import SlotReport
from adapter_commons.worker.step import Step

Tensors = Mapping[str, torch.Tensor]
# Digests, each with some of its rows.
Spans = Iterable[tuple[str, Sequence[int]]]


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
    # Columns of the logits beyond `vocabulary`, for adapters that add tokens.
    extra_tokens: int = 0
    # Whether a LoRA may scale and shift layers, and then the norms among those, with their widths.
    takes_scales: bool = False
    norms: Mapping[str, int] = field(default_factory=dict)
    # The quickest `x @ weight.T` here.
    linear: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = torch.nn.functional.linear
    # The matrices of one layer of experts, if those take a LoRA.
    expert_layers: Mapping[str, LinearShape] = field(default_factory=dict)

    @property
    def all_tokens(self) -> int:
        return self.vocabulary + self.extra_tokens

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


class Holder(ABC):
    """The API process decides what it holds. What runs inside a step must not fail."""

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

    def edit_logits(self, spans: Spans, hidden: torch.Tensor, logits: torch.Tensor) -> None:  # noqa: B027
        """Likewise, before any soft cap. `hidden` is what the head has multiplied."""

    def replace_logits(self, spans: Spans, hidden: torch.Tensor, logits: torch.Tensor) -> None:  # noqa: B027
        """Likewise, but last of all, and only for the rows that are sampled from."""

    def vocabulary(self, digest: str) -> int:
        """How many token ids its requests may sample, or 0 for as many as the base model's."""
        return 0

    def report(self) -> SlotReport:
        return SlotReport([])
