"""Bounds how many sequences one request may ask for, and how many it has in the engine."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

from adapter_commons.admission.capacity import Capacity
from adapter_commons.errors import BusyError, RequestError

_PIECE = 32


class SequenceCount:
    """The sequences that a tenant's requests have asked for, and that have not ended."""

    sequences = 0


class SequenceBudget:
    def __init__(
        self,
        size: int,
        max_sequences: int,
        shared: Sequence[Capacity] = (),
        together: SequenceCount | None = None,
    ) -> None:
        """Its key's or tenant's other requests have the same `shared` and `together`."""
        self._rooms = (Capacity(size), *shared)
        self.size = min(room.size for room in self._rooms)
        # The most sequences that go to the engine in one call.
        self.piece = min(_PIECE, self.size)
        self._max_sequences, self._unfinished = max_sequences, 0
        self._together = together or SequenceCount()
        self._turn = asyncio.Lock()
        self._ended_bytes = 0
        self._growing: set[Callable[[], int]] = set()

    @property
    def is_empty(self) -> bool:
        return not self._unfinished

    @property
    def reply_bytes(self) -> int:
        """An estimate of the memory that the request's outputs take so far."""
        return self._ended_bytes + sum(size() for size in self._growing)

    def announce(self, sequences: int) -> None:
        """Routes announce all of their prompts before the first one runs."""
        if self._unfinished + sequences > self._max_sequences:
            raise RequestError(
                f"the prompts times n are over {self._max_sequences} sequences; split the request, "
                "or raise --max-request-sequences"
            )
        if self._together.sequences + sequences > self._max_sequences:
            raise BusyError(
                f"this tenant's requests together ask for over {self._max_sequences} sequences; "
                "try again when one has ended"
            )
        self._count(sequences)

    def close(self) -> None:
        """A request that ends early has announced sequences that never ran."""
        self._together.sequences -= self._unfinished
        self._together = SequenceCount()

    @asynccontextmanager
    async def room_for(self, sequences: int) -> AsyncIterator[None]:
        with ExitStack() as taken:
            taken.callback(self._count, -sequences)
            async with self._turn:
                for room in self._rooms:
                    await room.take(sequences)
                    taken.callback(room.give, sequences)
                # So that other requests get the event loop between two pieces.
                await asyncio.sleep(0)
            yield

    @contextmanager
    def growing_by(self, size: Callable[[], int], *, is_kept: bool = True) -> Iterator[None]:
        """Around the run of some sequences, whose outputs take `size()` bytes."""
        self._growing.add(size)
        try:
            yield
        finally:
            self._growing.remove(size)
            self._ended_bytes += size() if is_kept else 0

    def _count(self, sequences: int) -> None:
        self._unfinished += sequences
        self._together.sequences += sequences
