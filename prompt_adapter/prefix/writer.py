"""Writes prefixes into the KV cache, as finished entries. Needs only torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from adapter_commons.worker.device_slots import device_indices, host_copy
from adapter_commons.worker.holder import Holder, Site, Tensors
from prompt_adapter.rows import ROWS_KEY

# Takes keys and values (`[tokens, heads, head size]`) and each token's position in the cache.
WriteCache = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


@dataclass(frozen=True)
class Placement:
    """A prefix's tokens `first .. first + len(positions)` go to these of one cache group."""

    first: int
    positions: list[int]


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
    positions = [
        block * block_size + position % block_size
        for position in range(first, length)
        if (block := blocks[position // block_size]) is not None
    ]
    return Placement(first, positions)


class PrefixWriter(Holder):
    """Prefixes stay in host memory. On the device they live only in the KV cache."""

    def __init__(self, site: Site) -> None:
        self._site = site
        # [layers, key and value, tokens, heads, head size], so that each copy is contiguous.
        self.host: dict[str, torch.Tensor] = {}

    def load(self, digest: str, tensors: Tensors) -> None:
        rows, shape = tensors[ROWS_KEY], self._site.cache_shape
        entries = rows.view(len(rows), shape.layers, 2, -1, shape.head_size)
        self.keep(digest, entries[:, :, :, self._site.own_heads])

    def keep(self, digest: str, entries: torch.Tensor) -> None:
        """`entries` is `[tokens, layers, key and value, this rank's heads, head size]`."""
        by_layer = entries.permute(1, 2, 0, 3, 4)
        self.host[digest] = host_copy(by_layer, self._site.dtype, self._site.device)

    def drop(self, digest: str) -> None:
        self.host.pop(digest, None)

    def needs_steps(self, digest: str) -> bool:
        return False

    def write(self, load: PrefixLoad, layers: Sequence[CacheLayer]) -> None:
        """Nothing waits for the device, which holds one layer's copy at a time."""
        positions = [
            device_indices(placement.positions, self._site.device) for placement in load.placements
        ]
        for layer, entries in zip(layers, self.host[load.digest], strict=True):
            if load.placements[layer.group].positions:
                first = load.placements[layer.group].first
                keys, values = (
                    half[first:].to(self._site.device, non_blocking=True) for half in entries
                )
                layer.write(keys, values, positions[layer.group])
