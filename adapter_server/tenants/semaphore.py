"""Shares a few places among tenants, so that none of them can take or queue for all."""

import asyncio
from collections import defaultdict
from contextlib import ExitStack


class TenantSemaphore:
    """A tenant's work waits behind its own. Only `each` of it competes with that of the others."""

    def __init__(self, *, each: int, total: int | None = None) -> None:
        self._shared = () if total is None else (asyncio.Semaphore(total),)
        # Only the admin makes tenants, so this stays small.
        self._own: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(each))

    async def take(self, tenant: str) -> ExitStack:
        """Waits for a place, which is free again when the stack is closed."""
        with ExitStack() as place:
            for semaphore in (self._own[tenant], *self._shared):
                await semaphore.acquire()
                place.callback(semaphore.release)
            return place.pop_all()
