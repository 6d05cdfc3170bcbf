"""Spaces out a tenant's loads while other tenants use the engine.

A load stops the engine, and its request's prompt then lengthens a step. Many at once would hold up
everyone else for seconds.
"""

import asyncio
import math
from collections import defaultdict
from functools import partial

from cachetools import TTLCache

from adapter_commons.admission.queue import PRESENT_SECONDS, AdmissionQueue

# A load that has waited long, as for a sleeping engine, has not cost that much.
_LONGEST_REST_SECONDS = 1


class ActiveTenants:
    """The tenants that have sent a request in the last `PRESENT_SECONDS`."""

    def __init__(self) -> None:
        self._present: TTLCache[str, None] = TTLCache(math.inf, PRESENT_SECONDS)

    def note(self, tenant: str) -> None:
        self._present[tenant] = None

    def has_others(self, tenant: str) -> bool:
        return len(self._present) > (tenant in self._present)


class LoadThrottle:
    """Each tenant loads one adapter at a time, and then rests for as long as that took."""

    def __init__(self) -> None:
        self._queues: dict[str, AdmissionQueue] = defaultdict(partial(AdmissionQueue, 1))

    def waiting(self, tenant: str | None = None) -> int:
        return sum(queue.waiting for own, queue in self._queues.items() if tenant in (None, own))

    async def enter(self, digest: str, tenant: str) -> None:
        """All requests for one adapter go in together. Unless this raises, `leave` must follow."""
        await self._queues[tenant].enter(digest)

    def leave(self, digest: str, tenant: str, load_seconds: float) -> None:
        rest = min(load_seconds, _LONGEST_REST_SECONDS)
        asyncio.get_running_loop().call_later(rest, self._queues[tenant].leave, digest)
