"""Bounds how many sequences one request may ask for, and how many it has in the engine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from adapter_commons.errors import RequestError

_PIECE = 32


class Window:
    def __init__(self, size: int, max_sequences: int) -> None:
        # The most sequences that go to the engine in one call.
        self.piece = min(_PIECE, size)
        self._max_sequences, self._unfinished = max_sequences, 0
        self._room = asyncio.Semaphore(size)
        self._turn = asyncio.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._unfinished

    def announce(self, sequences: int) -> None:
        """Routes announce all of their prompts before the first one runs."""
        self._unfinished += sequences
        if self._unfinished > self._max_sequences:
            raise RequestError(
                f"the prompts times n are over {self._max_sequences} sequences; split the request, "
                "or raise --max-request-sequences"
            )

    @asynccontextmanager
    async def room_for(self, sequences: int) -> AsyncIterator[None]:
        taken = 0
        try:
            async with self._turn:
                while taken < sequences:
                    await self._room.acquire()
                    taken += 1
                # So that other requests get the event loop between two pieces.
                await asyncio.sleep(0)
            yield
        finally:
            self._unfinished -= sequences
            for _ in range(taken):
                self._room.release()
