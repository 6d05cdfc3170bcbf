"""How a request names its adapters to the workers, and one engine step as the kinds see it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch

from adapter_commons.identity.adapter import Kind


class Stamp(NamedTuple):
    """Stands for an adapter in a request, so that no tensor travels."""

    digest: str
    virtual_tokens: int = 0
    # Of the request's cache. What was computed under one salt is not reused under another.
    salt: str | None = None
    # The first position that the adapter acts on.
    start: int = 0


Stamps = Mapping[Kind, Stamp]


@dataclass(frozen=True, slots=True)
class Segment:
    """One request's share of a step."""

    stamps: Stamps
    # Its rows of the step's tokens, and how many of its positions came before them.
    rows: range
    computed: int = 0
    # Its rows of the logits that the step samples from.
    sampled: range = range(0)
    # For each position of a prompt that came with embeddings, whether it is a token.
    is_token: Sequence[bool] = ()

    def rows_of(self, kind: Kind) -> range:
        """Those of `rows` that its adapter of this kind acts on."""
        return self.rows[max(self.stamps[kind].start - self.computed, 0) :]

    @property
    def token_rows(self) -> Sequence[int]:
        """Those of `rows` that stand for token ids."""
        rows = self.rows
        in_prompt = self.is_token[self.computed : self.computed + len(rows)]
        return [*compress(rows, in_prompt), *rows[len(in_prompt) :]] if in_prompt else rows


@dataclass(frozen=True, slots=True)
class Step:
    # Only of the requests that some holder needs to see.
    segments: Sequence[Segment]
    # `[tokens]` and `[tokens, width]`, on the device.
    ids: torch.Tensor
    embeds: torch.Tensor

    def of(self, kind: Kind) -> Iterator[tuple[str, Segment]]:
        """Each segment that has an adapter of this kind, with its digest."""
        return ((s.stamps[kind].digest, s) for s in self.segments if kind in s.stamps)
