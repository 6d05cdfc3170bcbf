"""`move-store` copies a local store into a shared one."""

import asyncio
import shutil

import pytest

from adapter_commons.catalog.admin_keys import GivenAdminKey
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.totals import UsageQuery
from adapter_commons.identity.adapter import Basis
from adapter_commons.identity.callers import ADMIN
from adapter_commons.identity.keys import NewKey
from adapter_commons.identity.quotas import Bounds
from adapter_commons.shared.move import move_store
from adapter_commons.store.folder import open_store
from adapter_server.tenants.ledger import Ledger
from tests.support.fleet import digest_of
from tests.support.server import ROOT, run_cli
from tests.unit.test_releases import Name
from tests.unit.test_store import add, canonical

pytestmark = pytest.mark.slow


def test_a_moved_store_still_knows_its_weights(fleet, tmp_path):
    path = shutil.copytree(ROOT / "tests/stores/format-1-catalog-008", tmp_path / "store")
    with open_store(path, "m", 5) as local:
        local.catalog.starts.record("old")
    (replica := fleet.replica()).catalog.starts.record("new")
    move_store(path, fleet.url, fleet.catalog, iter)
    parts = replica.catalog.changes()[1]["pair"].current.adapter.parts
    assert [part.basis for part in parts] == [Basis("old", True), Basis("old", False)]


def test_a_hidden_name_moves_with_its_store(fleet, tmp_path):
    with open_store(tmp_path, "m", 5) as local:
        entry = add(local, "a", canonical(1), Origin.FLAG, "files")
        local.catalog.hide("a", Origin.FLAG)
    assert move_store(tmp_path, fleet.url, fleet.catalog, iter) == 1
    replica = fleet.replica()
    assert replica.catalog.hidden() == {"a": entry}
    replica.store.verify(digest_of(entry))


def test_releases_keys_events_and_usage_move_with_their_store(fleet, tmp_path):
    def everything(catalog):
        usage = catalog.totals.read(UsageQuery(ADMIN), 0, 10)
        return catalog.histories(), catalog.keys.changes()[1], catalog.events.read(), usage

    with open_store(tmp_path, "m", 5) as local:
        name = Name(local)
        name.add(1), name.add(2, activate=False, labels={"eval": "0.9"})
        name.update(aliases={"next": 2}, traffic={1: 99.5, 2: 0.5}, keep_loaded=True)
        local.catalog.keys.create(NewKey(name="k", prefix="a/"), "admin")
        ledger = Ledger(local.catalog.totals)
        ledger.add(ADMIN, "a", 1, 2, 3)
        asyncio.run(ledger.close())
        before = everything(local.catalog)
    for _ in range(2):
        move_store(tmp_path, fleet.url, fleet.catalog, iter)
        assert everything(fleet.replica().catalog) == before and all(before)


def test_rotations_quotas_and_last_uses_move_with_their_store(fleet, tmp_path):
    def everything(catalog):
        keys = catalog.keys
        return keys.changes()[1], keys.uses(), catalog.admin_keys.read(), catalog.quotas.read()

    with open_store(tmp_path, "m", 5) as local:
        catalog = local.catalog
        catalog.keys.create(NewKey(name="k", prefix="a/"), "admin")
        catalog.keys.rotate("k", 3600, "admin")
        catalog.keys.note_uses(dict.fromkeys(catalog.keys.changes()[1], 1000))
        catalog.admin_keys.rotate(GivenAdminKey("the first admin key"), 0)
        catalog.quotas.update("a/", Bounds(max_adapters=3), "admin")
        before = everything(catalog)
    for _ in range(2):
        move_store(tmp_path, fleet.url, fleet.catalog, iter)
        assert everything(fleet.replica().catalog) == before and all(before)


def test_one_command_moves_a_local_store(fleet, tmp_path):
    path = shutil.copytree(ROOT / "tests/stores/format-1-catalog-003", tmp_path / "store")
    command = ["move-store", path, "--store", fleet.url, "--catalog", fleet.catalog]
    with open_store(path, "m", 5) as local:
        histories = local.catalog.histories()
        assert "a server still uses" in run_cli(*command).stderr
    assert "Copied 3 adapters" in run_cli(*command).stdout
    shared = fleet.replica()
    assert shared.catalog.histories() == histories
    fleet.let_the_grace_time_pass()
    shared.remote.sweep(())
    for digest in (
        d for history in histories.values() if history.entry for d in history.entry.digests
    ):
        shared.store.verify(digest)
    assert add(shared, "removed", canonical(1)).current.number == 2
    assert "Copied 0 adapters" in run_cli(*command).stdout
    add(shared, "a", canonical(8))
    assert "other versions of 'a'" in run_cli(*command).stderr
