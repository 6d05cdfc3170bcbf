"""Decides which digest holds which slot."""

from collections import OrderedDict
from dataclasses import dataclass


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
        self._capacity = capacity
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

    def check_integrity(self) -> None:
        assert sorted([*self._free, *self._slots.values()]) == list(range(self._capacity))
