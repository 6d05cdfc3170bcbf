"""Stores that the releases wrote open whole. `tests/stores/write.py` makes them."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from safetensors.torch import load_file
from sqlalchemy import select

from adapter_commons.admission.limits import Room
from adapter_commons.catalog import schema
from adapter_commons.catalog.migrations.versions import v016_towers
from adapter_commons.catalog.records import Origin, Release
from adapter_commons.catalog.upgrades import NewerCatalogError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.callers import ADMIN
from adapter_commons.sources.peft_layout import WEIGHTS_FILE
from adapter_commons.store.files import digest_of
from adapter_commons.store.folder import open_store
from adapter_server.kinds import read_adapter
from lora_bridge.lora.towers import STORED_WITHOUT
from tests.stores.contents import contents
from tests.support.memory_workers import manager_in_memory
from tests.support.models import describe
from tests.support.server import ROOT
from tests.unit.test_store import add, canonical

STORES = ROOT / "tests" / "stores"
REVISIONS = ["004", "008", "010", "011", "012", "013", "014", "015"]


def known_to(old, new):
    """`new` without the fields that the release of `old` did not have yet."""
    if isinstance(old, list):
        return [known_to(*pair) for pair in zip(old, new, strict=True)]
    if isinstance(old, dict) and old.keys() & {"entry", "versions", "adapter", "digest", "aliases"}:
        return {field: known_to(old[field], new[field]) for field in old}
    if isinstance(old, dict) and all(
        isinstance(key, dict) and "role" in key for key in old.values()
    ):
        return {at: {field: key[field] for field in old.get(at, key)} for at, key in new.items()}
    return new


def written_by(revision):
    """What that release read in its own stores, with the one text that a migration rewords."""
    text = (STORES / f"catalog-{revision}.json").read_text()
    written = json.loads(text.replace(v016_towers.FORMER_WARNING, STORED_WITHOUT))
    del written["commit"]
    return written


def assert_opens_whole(folder, revision):
    """It has all that the commit that wrote it read there, and every file."""
    catalog = folder.catalog
    written, found = written_by(revision), contents(catalog)
    assert {key: known_to(written[key], found[key]) for key in written} == written
    assert not any(found[key] for key in found.keys() - written.keys())

    histories = catalog.histories()
    assert dict(catalog.entries()) == {n: h.entry for n, h in histories.items() if h.entry}
    for digest in folder.store.digests():
        folder.store.collect(digest, catalog.is_referenced)
    for digest in {
        d for history in histories.values() if history.kept for d in history.kept.digests
    }:
        folder.store.verify(digest)
    with catalog.database.engine.connect() as db:
        assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []
        assert None not in set(db.scalars(select(schema.versions.c.replaced)))
    assert catalog.rollback("a", None).current.number == (1 if revision == "004" else 2)
    assert add(folder, "removed", canonical(1)).current.number == 2


def copy_of(revision, tmp_path, script=""):
    path = shutil.copytree(STORES / f"format-1-catalog-{revision}", tmp_path / "store")
    with closing(sqlite3.connect(path / "catalog.sqlite")) as database:
        database.executescript(script)
    return path


@pytest.mark.parametrize("revision", REVISIONS)
def test_the_store_of_a_release_opens_whole(tmp_path, revision):
    with open_store(copy_of(revision, tmp_path), "m", 5) as folder:
        assert_opens_whole(folder, revision)


@pytest.mark.parametrize(
    ("replaced", "expected"),
    [
        (("NULL", -1, "NULL"), [0, -1, 1]),
        # A replica of revision 004 added the last version.
        ((0, 1, "NULL"), [0, 1, 2]),
        # Version 1 was promoted again after an upgrade, so no rollback may lead back to it.
        ((3, "NULL", "NULL"), [3, 0, 2]),
    ],
)
def test_versions_without_a_record_roll_back_to_a_lower_one(tmp_path, replaced, expected):
    script = "".join(
        f"UPDATE versions SET replaced = {value} WHERE name = 'a' AND number = {number};"
        for number, value in enumerate(replaced, 1)
    )
    with open_store(copy_of("010", tmp_path, script), "m", 5) as folder:
        assert [v.replaced for v in folder.catalog.entries()["a"].versions] == expected


def test_a_stored_split_with_all_the_traffic_for_the_current_version_is_no_split(tmp_path):
    release = json.dumps({"aliases": {}, "traffic": {"2": 100}, "keep_loaded": False})
    script = f"UPDATE names SET release = '{release}' WHERE name = 'a'"
    with open_store(copy_of("010", tmp_path, script), "m", 5) as folder:
        entry = folder.catalog.entries()["a"]
        assert (entry.current.number, entry.release.traffic) == (2, {})
        assert folder.catalog.rollback("a", None).current.number == 1


def test_what_a_replica_of_revision_004_left_behind_is_mended(tmp_path):
    script = """
        DELETE FROM versions WHERE name = 'a' AND number IN (1, 3);
        UPDATE names SET removed_by = 'a/' WHERE name IN ('a/own', 'removed');
        UPDATE names
            SET release = '{"aliases": {"x": 1}, "traffic": {"1": 100}, "keep_loaded": false}'
            WHERE name IN ('dora', 'hidden');
    """
    with open_store(copy_of("010", tmp_path, script), "m", 5) as folder:
        histories = folder.catalog.histories()
        with folder.catalog.database.engine.connect() as db:
            removed = db.scalars(select(schema.names.c.name).filter_by(removed_by="a/")).all()
    assert histories["a"].entry.release == Release(keep_loaded=True)
    assert histories["dora"].kept.release == histories["hidden"].kept.release == Release({"x": 1})
    assert removed == ["removed"]


def test_a_lora_that_was_stored_with_the_former_mark_stays_one_for_text(tmp_path, tiny_llama):
    base, exported = describe(tiny_llama), tmp_path / "export"

    async def run():
        rooms = {Kind.LORA: Room(1, 8, 2, 1)}
        path = copy_of("010", tmp_path, "DELETE FROM base_weights")
        async with manager_in_memory(path, base, rooms=rooms) as (manager, _):
            with manager.leasing.lease("text-only") as lease:
                async with lease.running():
                    (lora,) = lease.selection.weights
            assert lora.is_text_only
            assert "add it again from the folder that training saved" in lora.warnings[-1]
            await manager.exporter.export("text-only", exported, None, ADMIN)
            plain = manager.registry.version("flagged").adapter
            return manager.store.path(lora.digest), manager.store.path(plain.digest)

    marked, plain = asyncio.run(run())
    assert "base_model.model.served_text_only" in load_file(marked / WEIGHTS_FILE)
    assert load_file(exported / WEIGHTS_FILE).keys() == load_file(plain / WEIGHTS_FILE).keys()
    again = [read_adapter(folder, base) for folder in (marked, exported)]
    assert all(lora.is_text_only for lora in again)
    assert digest_of(again[0]) == digest_of(again[1]) != plain.name


def test_a_local_catalog_that_a_newer_release_has_upgraded_is_left_alone(tmp_path):
    with open_store(tmp_path, "m", 5) as folder:
        add(folder, "a", canonical(1))
        with closing(sqlite3.connect(folder.path / "catalog.sqlite")) as database, database:
            database.execute("UPDATE alembic_version SET version_num = '999'")
        for refused in (lambda: folder.catalog.remove("a", Origin.API), folder.catalog.changes):
            with pytest.raises(NewerCatalogError, match="newer release"):
                refused()
