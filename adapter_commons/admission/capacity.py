"""A semaphore whose holders take several units at once, in the order of their arrival."""

import asyncio
from collections import deque


class Capacity:
    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._queue: deque[tuple[int, asyncio.Future[None]]] = deque()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def take(self, units: int) -> None:
        """Unless this raises, `give` must follow."""
        assert units <= self.size, "a larger wish would wait for ever"
        if not self._queue and units <= self._free:
            self._free -= units
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue.append((units, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.give(0 if turn.cancelled() else units)
            raise

    def give(self, units: int) -> None:
        self._free += units
        while self._queue and (self._queue[0][1].cancelled() or self._queue[0][0] <= self._free):
            wanted, turn = self._queue.popleft()
            if not turn.cancelled():
                self._free -= wanted
                turn.set_result(None)
