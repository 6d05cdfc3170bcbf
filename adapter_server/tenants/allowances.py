"""Bounds what one tenant's requests together take of the API process, with no quota set.

Callers without a scoped key are the operator's own, and only the bounds of each request bind them.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from typing import Protocol

from adapter_commons.admission.capacity import Capacity
from adapter_commons.admission.limits import Limits
from adapter_commons.admission.throttle import ActiveTenants
from adapter_commons.errors import BusyError, RefusalError, RequestError
from adapter_commons.identity.callers import Caller
from adapter_server.tenants.running import RunningQuotas
from adapter_server.tenants.sequences import SequenceBudget, SequenceCount

_MIN_REQUESTS = 1024
_UPLOADS = 4
# The HTTP server buffers the start of each body that waits.
_WAITING_BODIES = 256
_WATCH_SECONDS = 0.1
# Parsing a body and building a reply hold up the event loop. While other tenants are present, a
# tenant's next request waits several times as long as that takes.
_REST_PER_BYTE, _REST_PER_VALUE, _REST_PER_LIST, _REST_PER_PROMPT = 2e-8, 1e-6, 2e-5, 5e-4
# In seconds. Less is not worth a wait.
_LEAST_REST = 0.005
_SMALL_BYTES = 2**16


class Reply(Protocol):
    @property
    def is_unread(self) -> bool:
        """Whether it is a stream that waits for its client to read."""

    @property
    def is_built(self) -> bool:
        """Whether it is no stream, and only has to be sent."""

    def stop(self, refusal: RefusalError) -> None: ...


class Allowance:
    """What the requests of one tenant share."""

    def __init__(
        self, tenant: str, limits: Limits, batch: int, active_tenants: ActiveTenants
    ) -> None:
        self._tenant, self._active_tenants = tenant, active_tenants
        self._limits, self._batch = limits, batch
        # Twice the engine's batch keeps it full.
        self._sequences, self._announced = Capacity(2 * batch), SequenceCount()
        self._bodies, self._uploads = Capacity(limits.max_request_bytes), Capacity(_UPLOADS)
        self._unsized = Capacity(1)
        self._replies: dict[SequenceBudget, Reply] = {}
        self._watch: asyncio.TimerHandle | None = None
        self._entering, self._rested_at = asyncio.Lock(), 0.0
        self._requests = 0

    @asynccontextmanager
    async def request(
        self, quotas: Sequence[Capacity], reply: Reply
    ) -> AsyncIterator[SequenceBudget]:
        """Around each request of the tenant. `quotas` bound its sequences further."""
        if self._requests >= (most := max(self._limits.max_waiting, _MIN_REQUESTS)):
            raise BusyError(f"this tenant has {most} requests under way; try again shortly")
        shared = [*quotas, self._sequences]
        budget = SequenceBudget(
            self._batch, self._limits.max_request_sequences, shared, self._announced
        )
        self._requests += 1
        try:
            await self._rest()
            self._replies[budget] = reply
            self._watch_soon()
            yield budget
        finally:
            self._requests -= 1
            # A reply that was stopped for its size was never built.
            if self._replies.pop(budget, None):
                self._charge(budget.reply_bytes * _REST_PER_BYTE)

    async def hold_body(self, size: int, stack: ExitStack) -> None:
        """A parsed body stays in memory until `stack` closes."""
        await self._hold(self._bodies, size, stack)
        if size > _SMALL_BYTES:
            await self._rest()

    async def hold_unsized_body(self, stack: ExitStack) -> None:
        """Bodies that state no length are read one at a time, until `hold_body` can count them."""
        await self._hold(self._unsized, 1, stack)

    async def hold_upload(self, stack: ExitStack) -> None:
        await self._hold(self._uploads, 1, stack)

    def charge_for_parsing(self, body: bytes) -> None:
        """Lists and objects cost most, since they set the garbage collector off."""
        lists = body.count(b"[") + body.count(b"{")
        values = body.count(b",")
        self._charge(len(body) * _REST_PER_BYTE + values * _REST_PER_VALUE + lists * _REST_PER_LIST)

    def charge_for_rendering(self, prompts: int) -> None:
        self._charge(prompts * _REST_PER_PROMPT)

    def _charge(self, rest: float) -> None:
        if rest > _LEAST_REST and self._active_tenants.has_others(self._tenant):
            self._rested_at = max(self._rested_at, time.monotonic()) + rest

    async def _hold(self, room: Capacity, units: int, stack: ExitStack) -> None:
        if room.waiting >= _WAITING_BODIES:
            raise BusyError(
                f"{room.waiting} bodies of this tenant wait to be read; try again shortly"
            )
        await room.take(units)
        stack.callback(room.give, units)

    async def _rest(self) -> None:
        """One request goes on at a time, so that a burst does not fill the event loop's queue."""
        if self._active_tenants.has_others(self._tenant):
            async with self._entering:
                await asyncio.sleep(max(self._rested_at - time.monotonic(), 0))

    def _watch_soon(self) -> None:
        if self._replies and not self._watch:
            self._watch = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._check_replies)

    def _check_replies(self) -> None:
        """Ends the largest until all fit. Outputs that wait for a reader take more room."""
        self._watch, most = None, self._limits.max_reply_bytes
        sizes = {w: w.reply_bytes * (8 if r.is_unread else 1) for w, r in self._replies.items()}
        total = sum(sizes.values())
        growing = (budget for budget, reply in self._replies.items() if not reply.is_built)
        for budget in sorted(growing, key=sizes.__getitem__, reverse=True):
            if total <= most or not sizes[budget]:
                break
            total -= sizes[budget]
            self._replies.pop(budget).stop(_too_large(most, is_alone=sizes[budget] > most))
        self._watch_soon()


class Allowances:
    def __init__(self, limits: Limits, batch: int, active_tenants: ActiveTenants) -> None:
        """`batch` is how many sequences the engines run at once."""
        self._of_tenant = cache(lambda tenant: Allowance(tenant, limits, batch, active_tenants))
        self.running = RunningQuotas()

    def of(self, caller: Caller) -> Allowance | None:
        """None for a caller who is no tenant."""
        return self._of_tenant(caller.prefix) if caller.prefix else None


def _too_large(most: int, *, is_alone: bool) -> RefusalError:
    limit = f"over {most // 2**20} MiB of memory"
    if is_alone:
        return RequestError(
            f"the reply takes {limit}; ask for fewer sequences, tokens or logprobs, read a stream "
            "as it comes, or raise --max-reply-mib"
        )
    return BusyError(f"this tenant's replies together take {limit}; send fewer requests at once")
