"""Admits requests so that a bounded number of adapters is in use, and none starves."""

import asyncio
import math
from collections import Counter

from cachetools import TTLCache

# A tenant counts as present for this long after a request.
PRESENT_SECONDS = 30


class AdmissionQueue:
    """Once a request waits, its tenant's later ones wait behind it, even for an adapter in use.

    When an adapter's turn comes, all of a tenant's requests for it go in together. The tenant with
    the fewest places goes first, and equals take turns. A place stays free for each tenant that is
    present and has none, up to half of them. If none is free, such a tenant gets a `spare` one, and
    the engine then takes a slot for it from a tenant that has several.
    """

    def __init__(self, capacity: int, spare: int = 0) -> None:
        self._capacity, self._spare = capacity, spare
        self._inside: Counter[str] = Counter()
        # By tenant, and then by digest.
        self._places: dict[str, Counter[str]] = {}
        self._queues: dict[str, dict[str, list[asyncio.Future[None]]]] = {}
        self._present: TTLCache[str, None] = TTLCache(math.inf, PRESENT_SECONDS)

    @property
    def waiting(self) -> int:
        return sum(map(self.waiting_of, self._queues))

    def waiting_of(self, tenant: str) -> int:
        return sum(map(len, self._queues.get(tenant, {}).values()))

    def in_use(self, digest: str, tenant: str | None = None) -> bool:
        return digest in (self._inside if tenant is None else self._places.get(tenant, ()))

    def is_open(self, digest: str, tenant: str = "") -> bool:
        own = max(self._held(tenant), 1)
        is_next = tenant not in self._queues and all(own <= self._held(t) for t in self._queues)
        return is_next and self._fits(digest, tenant)

    async def enter(self, digest: str, tenant: str = "") -> None:
        """Wait for a place. Unless this raises, `leave` must follow."""
        self._present[tenant] = None
        if self.is_open(digest, tenant):
            self.join(digest, tenant)
            # Other tenants may wait for this adapter, or for the place that was kept free.
            self._admit()
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(tenant, {}).setdefault(digest, []).append(turn)
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._withdraw(digest, tenant, turn)
            else:
                self.leave(digest, tenant)
            raise

    def join(self, digest: str, tenant: str = "") -> None:
        """One more place for an adapter that has its turn. `leave` must follow."""
        self._inside[digest] += 1
        self._places.setdefault(tenant, Counter())[digest] += 1

    def leave(self, digest: str, tenant: str = "") -> None:
        own = self._places[tenant]
        for counts in (self._inside, own):
            counts[digest] -= 1
            if not counts[digest]:
                del counts[digest]
        if not own:
            del self._places[tenant]
        if digest not in own:
            self._admit()

    def _held(self, tenant: str) -> int:
        return len(self._places.get(tenant, ()))

    def _fits(self, digest: str, tenant: str) -> bool:
        if digest in self._inside:
            return True
        if not self._held(tenant) and any(self._held(other) > 1 for other in self._places):
            return len(self._inside) < self._capacity + self._spare
        idle = len(self._present) - sum(t in self._present for t in self._places)
        spared = min(idle, self._capacity // 2) if self._held(tenant) else 0
        return len(self._inside) + spared < self._capacity

    def _next(self) -> tuple[str, str]:
        tenant = min(self._queues, key=self._held)
        return next(iter(self._queues[tenant])), tenant

    def _withdraw(self, digest: str, tenant: str, turn: asyncio.Future[None]) -> None:
        queue = self._queues.get(tenant, {})
        if turn in queue.get(digest, ()):
            queue[digest].remove(turn)
            if not queue[digest]:
                del queue[digest]
            if not queue:
                del self._queues[tenant]
            self._admit()

    def _admit(self) -> None:
        while self._queues and self._fits(*(first := self._next())):
            digest, tenant = first
            queue = self._queues.pop(tenant)
            for turn in queue.pop(digest):
                if not turn.cancelled():
                    self.join(digest, tenant)
                    turn.set_result(None)
            if queue:
                self._queues[tenant] = queue
