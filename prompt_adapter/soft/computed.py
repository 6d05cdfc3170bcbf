"""Keeps what the model has made of soft prompts' rows, so that later steps can leave them out.

Those rows come first, so they depend on the request's adapters and on nothing else. The prefix
cache has only their whole blocks. Needs only torch.
"""

from dataclasses import dataclass, field

import torch
from cachetools import LRUCache

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Stamp, Step

# All of a request's adapters, with its salt.
Key = frozenset[Stamp]


@dataclass(frozen=True)
class _Entry:
    positions: range
    # A row for each position. Its columns are the caller's business.
    values: torch.Tensor


@dataclass
class Reuse:
    """One step's rows of soft prompts: those that are `known`, and those that are `wanted`."""

    known: list[int] = field(default_factory=list)
    values: list[torch.Tensor] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)
    # In the order of `wanted`.
    missing: dict[Key, range] = field(default_factory=dict)


class ComputedRows:
    def __init__(self, most_bytes: int) -> None:
        self._entries: LRUCache[Key, _Entry] = LRUCache(most_bytes, lambda e: e.values.nbytes)

    def look_up(self, step: Step) -> Reuse:
        reuse = Reuse()
        for _, segment in step.of(Kind.SOFT_PROMPT):
            first, length = segment.computed, segment.stamps[Kind.SOFT_PROMPT].virtual_tokens
            if not (positions := range(first, min(length, first + len(segment.rows)))):
                continue
            key = frozenset(segment.stamps.values())
            entry, rows = self._entries.get(key), segment.rows[: len(positions)]
            if entry and positions[0] in entry.positions and positions[-1] in entry.positions:
                reuse.known += rows
                reuse.values.append(entry.values[first - entry.positions.start :][: len(rows)])
            elif key not in reuse.missing:
                reuse.wanted += rows
                reuse.missing[key] = positions
        return reuse

    def keep(self, reuse: Reuse, values: torch.Tensor) -> None:
        """`values` are those of the wanted rows. A later token's overflow may have spoiled some."""
        pieces = torch.split(values, [len(positions) for positions in reuse.missing.values()])
        for (key, positions), piece in zip(reuse.missing.items(), pieces, strict=True):
            if piece.nbytes <= self._entries.maxsize and piece.isfinite().all():
                self._entries[key] = _Entry(positions, piece.clone())

    def drop(self, digest: str) -> None:
        for key in [key for key in self._entries if any(s.digest == digest for s in key)]:
            del self._entries[key]
