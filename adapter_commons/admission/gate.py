"""Admits requests so that a bounded number of adapters is in use, and none starves."""

import asyncio
from collections import Counter


class Gate:
    """Once a request waits, later ones wait behind it, even those of an adapter in use.

    When an adapter's turn comes, all requests that wait for it go in together.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inside: Counter[str] = Counter()
        self._queue: dict[str, list[asyncio.Future[None]]] = {}

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queue.values()))

    def in_use(self, digest: str) -> bool:
        return digest in self._inside

    def is_open(self, digest: str) -> bool:
        return not self._queue and self._fits(digest)

    async def enter(self, digest: str) -> None:
        """Wait for a place. Unless this raises, `leave` must follow."""
        if self.is_open(digest):
            self._inside[digest] += 1
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue.setdefault(digest, []).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._withdraw(digest, turn)
            else:
                self.leave(digest)
            raise

    def join(self, digest: str) -> None:
        """One more place for an adapter that is in use. `leave` must follow."""
        assert self.in_use(digest)
        self._inside[digest] += 1

    def leave(self, digest: str) -> None:
        self._inside[digest] -= 1
        if not self._inside[digest]:
            del self._inside[digest]
            self._admit()

    def check_integrity(self) -> None:
        assert len(self._inside) <= self._capacity
        assert not self._queue or not self._fits(next(iter(self._queue)))

    def _fits(self, digest: str) -> bool:
        return digest in self._inside or len(self._inside) < self._capacity

    def _withdraw(self, digest: str, turn: asyncio.Future[None]) -> None:
        if turn in self._queue.get(digest, ()):
            self._queue[digest].remove(turn)
            if not self._queue[digest]:
                del self._queue[digest]
                self._admit()

    def _admit(self) -> None:
        while self._queue and self._fits(digest := next(iter(self._queue))):
            for turn in self._queue.pop(digest):
                if not turn.cancelled():
                    self._inside[digest] += 1
                    turn.set_result(None)
