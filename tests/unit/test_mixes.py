"""How a mix is written, and which adapters it may displace."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest

from adapter_commons.admission.limits import Room
from adapter_commons.errors import BusyError, RequestError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.callers import ANONYMOUS, Caller
from adapter_commons.identity.keys import Key
from adapter_commons.identity.mixes import terms_in, without_weights, written
from adapter_server.releases import collector
from tests.support.memory_workers import manager_in_memory
from tests.support.models import describe


@pytest.mark.parametrize(
    "mix",
    [
        "0.5*a+-10*b@2",
        " 0.5 * a + -10 * b@2\n",
        ".5*a+-10.*b@2",
        "5e-1*a+-1E+1*b@2",
        "a*0.5+b@2*-1.0e+01",
    ],
)
def test_typed_forms_are_the_same_mix(mix):
    assert terms_in(mix) == [("a", 0.5), ("b@2", -10)]
    assert without_weights(mix) == "a+b@2"


def test_names_that_look_like_weights():
    assert terms_in("2*7+tone+1*v-1e+3*inf") == [("7", 2), ("tone", None), ("v-1e", 1), ("inf", 3)]


@pytest.mark.parametrize("weight", [0.1 + 0.2, -0.0, 3.0, 1e30, 1e-7])
def test_a_written_weight_is_read_back(weight):
    assert terms_in(f"{written(weight)}*a") == [("a", weight)]


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        ("0,5*a", "no comma"),
        ("0.5*a,0.5*b", r"put `\+` between"),
        ("0.7*a - 0.3*b", "before a negative weight"),
        *((f"{weight}*a", "finite decimal") for weight in ("nan", "-inf", "1/2", "50%", "\u0663")),
        ("1e999*a", "too large"),
        *((mix, "lacks a name or a weight") for mix in ("*", "*a", "0.5*", "0.5*a+", "1*a++b")),
        ("+".join(["1*a"] * 300), "over 32 LoRAs"),
        ("1*a+" * 10**6, "at most 32 LoRAs"),
    ],
    ids=lambda text: text[:16],
)
def test_other_forms_are_refused_with_the_cause(mix, cause):
    with pytest.raises(RequestError, match=cause):
        terms_in(mix)


@pytest.fixture
def started(llama_zoo, tmp_path, monkeypatch):
    """Eight slots, so two for a tenant's mixes, and the LoRAs `t/wide`, `t/qv` and `t/ends`."""
    monkeypatch.setattr(collector, "_GRACE_SECONDS", 0)

    @asynccontextmanager
    async def start(loaded=8):
        rooms, base = {Kind.LORA: Room(8, 64, loaded, 8)}, describe(llama_zoo.model)
        async with manager_in_memory(tmp_path, base, rooms=rooms) as (manager, workers):
            for name in ("wide", "qv", "ends"):
                await manager.changes.add(f"t/{name}", llama_zoo.loras[name])
            yield manager, workers

    return start


async def use(manager, model, caller=ANONYMOUS, until=None):
    with manager.leasing.lease(model, caller=caller) as lease:
        async with lease.running():
            await (until.wait() if until else asyncio.sleep(0))
            return lease.selection.weights[0].digest


async def stored_and_used(manager, count):
    for at in range(count):
        await manager.combiner.merge(f"stored-{at}", {"t/qv": at + 2})
    return {await use(manager, f"stored-{at}") for at in range(count)}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("others", "loaded", "mixes"), [(7, 8, 1), (7, 99, 1), (2, 99, 2)])
def test_a_sweep_replaces_its_own_mixes(started, tmp_path, others, loaded, mixes):
    async def run():
        async with started(loaded) as (manager, workers):
            kept = await stored_and_used(manager, others)
            kept |= {await use(manager, "1*t/qv", tenant)} if others == 2 else set()
            files = {*tmp_path.glob("adapters/**/*")}
            for at in range(12):
                await use(manager, f"{at}*t/wide+0.5*t/qv")
            assert kept < workers.held and len(workers.held - kept) == mixes
            assert {*tmp_path.glob("adapters/**/*")} == files
            assert not [*tmp_path.glob("scratch/*")]

    tenant = Caller("t", Key(name="t", prefix="t/", role="use", created_at=0))
    asyncio.run(run())


def test_mixes_that_wait_or_are_given_up_hold_up_no_stored_adapter(started):
    async def run():
        async with started() as (manager, workers):
            cache, done = manager.residency.caches[Kind.LORA], asyncio.Event()
            for at in range(12):
                leaving = asyncio.create_task(use(manager, f"{at}*t/qv"))
                await asyncio.sleep(0)
                leaving.cancel()
                await asyncio.wait([leaving])
                assert len(cache._mixes) <= 2
            await until(lambda: not cache._loading)
            mixes = [use(manager, f"{at}*t/wide", until=done) for at in range(3)]
            running = asyncio.gather(*mixes)
            await until(lambda: cache.waiting() == 1)
            with pytest.raises(BusyError):
                await use(manager, "9*t/wide")
            await use(manager, "t/ends")
            done.set()
            await running
            assert len(workers.held) == 3

    asyncio.run(run())


def test_its_parts_last_while_it_runs_and_it_goes_with_them(started):
    async def run():
        async with started() as (manager, workers):
            digest = manager.registry.version("t/qv").adapter.digest
            with manager.leasing.lease("0.5*t/qv+t/wide") as lease:
                await manager.changes.remove("t/qv")
                await manager.collector.collect()
                async with lease.running():
                    assert len(workers.held) == 1
            await until(lambda: not workers.held)
            assert digest not in manager.store.digests()

    asyncio.run(run())


def test_leases_share_their_open_files(started):
    async def run():
        async with started() as (manager, _):
            with ExitStack() as leases:
                before = psutil.Process().num_fds()
                for at in range(200):
                    leases.enter_context(manager.leasing.lease(f"{at}*t/qv+t/wide+t/ends"))
                assert psutil.Process().num_fds() < before + 50

    asyncio.run(run())
