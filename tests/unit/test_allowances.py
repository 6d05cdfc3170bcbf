"""What one tenant's requests may take together."""

import asyncio
from contextlib import AsyncExitStack, ExitStack
from types import SimpleNamespace

import pytest

from adapter_commons.admission.limits import Limits
from adapter_commons.admission.throttle import ActiveTenants
from adapter_commons.errors import BusyError
from adapter_commons.identity.callers import ADMIN, Caller
from adapter_commons.identity.keys import Key
from adapter_server.bridge.frontend.generation.client import AdapterEngineClient
from adapter_server.tenants.allowances import Allowances

LIMITS = Limits({}, 1, 1, 1000, 100, 1, 1, max_reply_bytes=1000)
ACME, RIVAL = (Caller(t, Key(name=t, prefix=f"{t}/", created_at=0)) for t in ("acme", "rival"))


def run(case):
    async def main():
        allowances, stopped = Allowances(LIMITS, 8, ActiveTenants()), {}

        async def window_of(caller, is_built=False):
            reply = SimpleNamespace(is_unread=False, is_built=is_built)
            reply.stop = lambda why: stopped.update({budget: why})
            request = allowances.of(caller).request([], reply)
            return (budget := await stack.enter_async_context(request))

        async with AsyncExitStack() as stack:
            await case(SimpleNamespace(of=allowances.of, window_of=window_of, stopped=stopped))

    asyncio.run(main())


def test_a_tenants_bodies_wait_for_each_other_and_for_nobody_elses():
    async def case(server):
        with ExitStack() as later:
            with ExitStack() as first:
                await server.of(ACME).hold_body(800, first)
                second = asyncio.create_task(server.of(ACME).hold_body(800, later))
                await server.of(RIVAL).hold_body(1000, later)
                await asyncio.sleep(0)
                assert not second.done()
            await second
        assert server.of(ADMIN) is None

    run(case)


def test_a_tenants_sequences_count_together_until_their_request_ends():
    async def case(server):
        first, second, other = [await server.window_of(each) for each in (ACME, ACME, RIVAL)]
        first.announce(60)
        other.announce(100)
        with pytest.raises(BusyError, match="together ask for over 100"):
            second.announce(60)
        first.close()
        second.announce(100)

    run(case)


def test_only_a_tenants_largest_reply_gives_way():
    async def case(server):
        windows = [await server.window_of(each) for each in (ACME, ACME, RIVAL)]
        # One that is only being sent would break off behind its 200.
        windows.append(await server.window_of(RIVAL, is_built=True))
        for budget, size in zip(windows, (400, 700, 0, 1100), strict=True):
            with budget.growing_by(lambda size=size: size):
                pass
        while not server.stopped:
            await asyncio.sleep(0.01)
        assert {w: why.status for w, why in server.stopped.items()} == {windows[1]: 429}

    run(case)


def test_a_request_that_has_lost_its_context_fails_and_shares_no_cache():
    client = SimpleNamespace(serves_http=True)
    with pytest.raises(LookupError):
        AdapterEngineClient.generate(client, {}, None, "id")
