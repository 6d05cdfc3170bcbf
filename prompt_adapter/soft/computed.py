"""Keeps what the model has made of soft prompts' rows, so that later steps can leave them out.

Those rows come first, so they depend on the request's adapters and on nothing else. The prefix
cache has only their whole blocks. Needs only torch.
"""

from dataclasses import dataclass, field

import torch
from cachetools import LRUCache

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Step

# The digests of all of a request's adapters, and its salt.
Key = tuple[frozenset[str], str | None]
# Any caller can make up salts, so one set of adapters keeps rows for only this many.
_SALTS = 4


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
        # For each set of adapters, its entries by salt. The one that was used last comes last.
        self._entries: LRUCache[frozenset[str], dict[str | None, _Entry]] = LRUCache(
            most_bytes, _bytes
        )

    def look_up(self, step: Step) -> Reuse:
        reuse = Reuse()
        for _, segment in step.of(Kind.SOFT_PROMPT):
            first, own = segment.computed, segment.stamps[Kind.SOFT_PROMPT]
            if not (positions := range(first, min(own.virtual_tokens, first + len(segment.rows)))):
                continue
            key = frozenset(stamp.digest for stamp in segment.stamps.values()), own.salt
            entry, rows = self._use(*key), segment.rows[: len(positions)]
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
                self._add(*key, _Entry(positions, piece.clone()))

    def drop(self, digest: str) -> None:
        for digests in [digests for digests in self._entries if digest in digests]:
            del self._entries[digests]

    def _use(self, digests: frozenset[str], salt: str | None) -> _Entry | None:
        by_salt = self._entries.get(digests, {})
        entry: _Entry | None = by_salt.pop(salt, None)
        if entry:
            by_salt[salt] = entry
        return entry

    def _add(self, digests: frozenset[str], salt: str | None, entry: _Entry) -> None:
        by_salt = self._entries.pop(digests, {}) | {salt: entry}
        while len(by_salt) > _SALTS or _bytes(by_salt) > self._entries.maxsize:
            del by_salt[next(iter(by_salt))]
        self._entries[digests] = by_salt


def _bytes(by_salt: dict[str | None, _Entry]) -> int:
    return sum(entry.values.nbytes for entry in by_salt.values())
