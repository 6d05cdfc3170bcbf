"""Keys, quotas, turns at slots and the ledger, without an engine."""

import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from adapter_commons.admission.host_cache import HostCache
from adapter_commons.admission.queue import AdmissionQueue
from adapter_commons.admission.throttle import ActiveTenants
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import Author
from adapter_commons.catalog.totals import UsageQuery
from adapter_commons.errors import ForbiddenError, StorageError, UnauthorizedError
from adapter_commons.identity.adapter import Adapter, Kind
from adapter_commons.identity.callers import ADMIN, Caller
from adapter_commons.identity.keys import KeyTerms, NewKey
from adapter_commons.store.folder import open_store
from adapter_server.catalog_copy.keyring import Keyring
from adapter_server.tenants import ledger
from tests.support.invariants import check_queue
from tests.unit.test_store import canonical


@pytest.fixture
def folder(tmp_path):
    with open_store(tmp_path, "m", 5) as folder:
        yield folder


def assert_racing_adds_stay_within_the_quota(replicas):
    _, key = replicas[0].catalog.keys.create(NewKey(name="q", prefix="q/", max_adapters=3), "admin")

    def add(at):
        replica = replicas[at % len(replicas)]
        with replica.store.put(canonical(at)) as stored:
            replica.catalog.add(f"q/{at}", stored, Origin.API, author=Author(Caller("q", key)))

    with ThreadPoolExecutor(4) as pool:
        errors = [done.exception() for done in [pool.submit(add, at) for at in range(12)]]
    assert [type(error) for error in errors if error] == [ForbiddenError] * 9
    assert sum(name.startswith("q/") for name in replicas[0].catalog.changes()[1]) == 3


def test_racing_adds_stay_within_the_quota(folder):
    assert_racing_adds_stay_within_the_quota([folder])


@pytest.mark.parametrize(
    "fields",
    [
        {"prefix": "acme"},
        {"prefix": ""},
        {"prefix": "a/", "role": "monitor"},
        {"prefix": "a/", "name": "admin"},
        {"prefix": "a/", "expires_at": "2001-01-01T00:00Z"},
        {"prefix": "a/", "expires_at": "2999-01-01T00:00"},
        {"prefix": "a/", "expires_at": "9999-12-31T23:59:59-12:00"},
        {"prefix": "a/", "max_adapter": 1},
    ],
)
def test_unclear_terms_are_refused(fields):
    with pytest.raises(ValidationError):
        NewKey(**{"name": "k", **fields})


def test_a_secret_is_stored_nowhere_and_ends_when_revoked_or_expired(folder):
    keys, keyring = folder.catalog.keys, Keyring()
    secret, _ = keys.create(NewKey(name="k", prefix="a/"), "admin")
    expired, _ = keys.create(KeyTerms(name="old", prefix="a/", expires_at=1), "admin")
    assert not any(secret.encode() in file.read_bytes() for file in folder.path.glob("catalog.*"))
    keyring.apply(*keys.changes(), is_whole=True)
    assert (keyring.caller(secret).prefix, keyring.caller(secret + "x")) == ("a/", None)
    keys.revoke("k", "admin")
    successor, _ = keys.create(NewKey(name="k", prefix="a/"), "admin")
    keyring.apply(*keys.changes(keyring.revision), is_whole=False)
    for dead, cause in ((secret, "revoked"), (expired, "expired")):
        with pytest.raises(UnauthorizedError, match=cause):
            keyring.caller(dead)
    assert keyring.caller(successor).name == "k"


def test_a_flood_leaves_another_tenant_a_place_and_takes_all_when_alone():
    async def run():
        gate = AdmissionQueue(4)
        flood = [asyncio.create_task(gate.enter(f"d{at}", "loud/")) for at in range(50)]
        await asyncio.sleep(0)
        assert sum(task.done() for task in flood) == 4
        quiet = asyncio.create_task(gate.enter("q", "quiet/"))
        await asyncio.sleep(0)
        gate.leave("d0", "loud/")
        await asyncio.wait_for(quiet, 1)
        gate.leave("q", "quiet/")
        assert gate.is_open("other", "quiet/") and gate.waiting == 46

    asyncio.run(run())


@pytest.mark.parametrize(("others", "at_once"), [([], 4), (["quiet/"], 1)])
def test_loads_go_one_by_one_only_while_another_tenant_is_there(others, at_once):
    loading, most = set(), []

    class Loader:
        async def verify(self, adapter):
            loading.add(adapter.digest)

        async def load(self, adapter):
            await asyncio.sleep(0.001)
            most.append(len(loading))
            loading.remove(adapter.digest)

    async def run():
        cache = HostCache(8, 8, Loader(), active_tenants := ActiveTenants())
        for tenant in ("loud/", *others):
            active_tenants.note(tenant)
        adapters = [Adapter(str(at % 4), Kind.LORA, "LORA", 1) for at in range(12)]
        await asyncio.gather(*(cache.use(adapter, "loud/") for adapter in adapters))
        assert (len(most), max(most), cache.waiting()) == (4, at_once, 0)

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(5))
def test_every_tenant_gets_through_the_gate(seed):
    async def run():
        gate, dice = AdmissionQueue(dice_capacity := 1 + seed % 3), random.Random(seed)

        async def request(digest, tenant, steps):
            await gate.enter(digest, tenant)
            try:
                for _ in range(steps):
                    await asyncio.sleep(0)
                    check_queue(gate)
            finally:
                gate.leave(digest, tenant)

        tasks = []
        for _ in range(300):
            choice = (str(dice.randrange(3 * dice_capacity)), dice.choice("abc"), dice.randrange(9))
            tasks.append(asyncio.create_task(request(*choice)))
            await asyncio.sleep(0)
            if dice.random() < 0.1:
                dice.choice(tasks).cancel()
        assert not (await asyncio.wait(tasks, timeout=10))[1]
        assert not any(task.exception() for task in tasks if not task.cancelled())
        assert gate.waiting == 0

    asyncio.run(run())


def test_a_write_that_fails_or_is_repeated_neither_loses_nor_doubles(folder, monkeypatch):
    totals, dice = folder.catalog.totals, random.Random(0)
    write = totals.write

    def unsure(rows):
        if dice.random() < 0.6:
            write(rows)
        if dice.random() < 0.5:
            raise StorageError
        write(rows)

    async def run():
        books = [ledger.Ledger(totals), ledger.Ledger(totals)]
        for at in range(200):
            dice.choice(books).add(ADMIN, f"m{at % 5}", 1, 10, 3)
            if at % 7 == 0:
                await asyncio.gather(dice.choice(books).write(), return_exceptions=True)
        monkeypatch.setattr(totals, "write", write)
        for book in books:
            await book.close()

    monkeypatch.setattr(totals, "write", unsure)
    monkeypatch.setattr(ledger, "_ROWS_IN_MEMORY", 3)
    asyncio.run(run())
    rows = totals.read(UsageQuery(ADMIN), 0, 100)
    sums = [
        sum(getattr(row, c) for row in rows)
        for c in ("requests", "prompt_tokens", "completion_tokens")
    ]
    assert sums == [200, 2000, 600]


def test_the_client_imports_neither_torch_nor_vllm():
    code = "import sys; from adapter_server import Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "httpx" in modules and not {"torch", "vllm", "sqlalchemy"} & {*modules}
