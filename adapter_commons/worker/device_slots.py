"""Device slots, which adapters take in turn, and copies to them that never wait."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class SlotReport:
    """The digests that hold slots, and counts since the start."""

    digests: list[str]
    hits: int = 0
    misses: int = 0
    evictions: int = 0


class SlotTable:
    """A fixed number of slots; when all are taken, the least recently used changes hands."""

    def __init__(self, capacity: int) -> None:
        self._free = list(reversed(range(capacity)))
        self._slots: OrderedDict[str, int] = OrderedDict()
        self._hits = self._misses = self._evictions = 0

    def acquire(self, digest: str) -> tuple[int, bool]:
        """The digest's slot, and whether it held it already. If not, the caller fills it.

        The slot is the digest's only until the next call.
        """
        if digest in self._slots:
            self._hits += 1
            self._slots.move_to_end(digest)
            return self._slots[digest], True
        self._misses += 1
        self._evictions += not self._free
        slot = self._free.pop() if self._free else self._slots.popitem(last=False)[1]
        self._slots[digest] = slot
        return slot, False

    def release(self, digest: str) -> None:
        """Free the digest's slot, if it has one."""
        if digest in self._slots:
            self._free.append(self._slots.pop(digest))

    def report(self) -> SlotReport:
        return SlotReport(list(self._slots), self._hits, self._misses, self._evictions)


class SlotCache:
    """Each adapter's tensors in host memory, and those of the latest used in device slots.

    Copies run in order on one stream, so a slot may change hands right after it is read, and a
    step may use more adapters than there are slots.
    """

    def __init__(self, slots: torch.Tensor) -> None:
        """`slots` is `[count, values]`, on the model's device."""
        self.host: dict[str, list[torch.Tensor]] = {}
        self.table = SlotTable(len(slots))
        self._slots = slots

    def load(self, digest: str, *tensors: torch.Tensor) -> None:
        self.host[digest] = [host_copy(t, self._slots.dtype, self._slots.device) for t in tensors]

    def drop(self, digest: str) -> None:
        self.table.release(digest)
        self.host.pop(digest, None)

    def resident(self, digest: str) -> list[torch.Tensor]:
        """Its tensors on the device. Use them before the next call."""
        host = self.host[digest]
        slot, filled = self.table.acquire(digest)
        sizes = [tensor.numel() for tensor in host]
        pieces = self._slots[slot, : sum(sizes)].split_with_sizes(sizes)
        views = [piece.view_as(tensor) for piece, tensor in zip(pieces, host, strict=True)]
        for view, tensor in () if filled else zip(views, host, strict=True):
            view.copy_(tensor, non_blocking=True)
        return views


def rows_by_digest(
    spans: Iterable[tuple[str, Sequence[int]]], device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """Joins the rows of each digest into one index on the device."""
    rows: dict[str, list[int]] = defaultdict(list)
    for digest, span in spans:
        rows[digest] += span
    return ((digest, device_indices(joined, device)) for digest, joined in rows.items() if joined)


def host_copy(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A contiguous copy that `device` can read without blocking. Never write to it."""
    return torch.empty(tensor.shape, dtype=dtype, pin_memory=device.type == "cuda").copy_(tensor)


def device_indices(indices: Sequence[int], device: torch.device) -> torch.Tensor:
    """Does not wait for the device."""
    host = torch.tensor(indices, dtype=torch.int64, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
