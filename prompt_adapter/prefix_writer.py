"""Writes prefixes into the KV cache, as finished entries. Needs only torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from adapter_commons.batch import device_indices, host_copy

# Takes keys and values (`[tokens, heads, head size]`) and each token's cache slot.
WriteCache = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


@dataclass(frozen=True)
class Placement:
    """A prefix's tokens `first .. first + len(slots)` go to these slots of one cache group."""

    first: int
    slots: list[int]


@dataclass(frozen=True)
class PrefixLoad:
    digest: str
    # One for each KV cache group.
    placements: list[Placement]


@dataclass(frozen=True)
class CacheLayer:
    group: int
    write: WriteCache


def place(first: int, length: int, blocks: Sequence[int | None], block_size: int) -> Placement:
    """Where tokens `first .. length` go. Blocks that a sliding window has passed are None."""
    passed = next((at for at, block in enumerate(blocks) if block is not None), len(blocks))
    first = min(max(first, passed * block_size), length)
    slots = [
        block * block_size + position % block_size
        for position in range(first, length)
        if (block := blocks[position // block_size]) is not None
    ]
    return Placement(first, slots)


class PrefixWriter:
    """Prefixes stay in host memory. On the device they live only in the KV cache."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        # [layers, key and value, tokens, heads, head size], so that each copy is contiguous.
        self._host: dict[str, torch.Tensor] = {}

    def load(self, digest: str, entries: torch.Tensor) -> None:
        """`entries` is `[tokens, layers, key and value, this rank's heads, head size]`."""
        self._host[digest] = host_copy(entries.permute(1, 2, 0, 3, 4), self._dtype, self._device)

    def drop(self, digest: str) -> None:
        self._host.pop(digest, None)

    def entries(self, digest: str) -> torch.Tensor:
        """`[layers, key and value, tokens, heads, head size]`, in host memory."""
        return self._host[digest]

    def write(self, load: PrefixLoad, layers: Sequence[CacheLayer]) -> None:
        """Nothing waits for the device, which holds one layer's copy at a time."""
        slots = [device_indices(placement.slots, self._device) for placement in load.placements]
        for layer, entries in zip(layers, self._host[load.digest], strict=True):
            if load.placements[layer.group].slots:
                first = load.placements[layer.group].first
                keys, values = (
                    half[first:].to(self._device, non_blocking=True) for half in entries
                )
                layer.write(keys, values, slots[layer.group])
