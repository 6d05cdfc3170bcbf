"""Rollbacks, hidden names, and changes whose sequel fails."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing
from datetime import date
from types import SimpleNamespace

import pytest

from adapter_commons.catalog.records import Origin, Release
from adapter_commons.errors import NotFoundError, OutageError, RequestError
from adapter_commons.identity.adapter import Adapter, Kind, as_one
from adapter_commons.store.folder import open_store
from adapter_server.catalog_copy.follower import Follower
from adapter_server.catalog_copy.registry import Registry
from adapter_server.releases.watch import Watcher
from tests.support.server import ROOT
from tests.unit.test_store import add, canonical


@pytest.fixture
def folder(tmp_path):
    with open_store(tmp_path / "store", "m", 5) as folder:
        yield folder


def current_after(folder, steps):
    """`+` adds a version, `<` rolls back, and a digit rolls back to that version."""
    for at, step in enumerate(steps):
        if step == "+":
            entry = add(folder, "a", canonical(at))
        else:
            entry = folder.catalog.rollback("a", None if step == "<" else int(step))
    return entry.current.number


@pytest.mark.parametrize(
    ("steps", "current"),
    [("++<+<", 1), ("+++<<", 1), ("+++<+<<", 1), ("+++1+<", 1), ("+++13<", 1), ("++++2<", 1)],
)
def test_a_rollback_leads_to_the_version_that_was_current_before(folder, steps, current):
    assert current_after(folder, steps) == current


def test_a_rejected_version_never_comes_back_by_itself(tmp_path):
    with open_store(tmp_path, "m", 3) as folder:
        assert current_after(folder, "++<++<") == 3
        # Version 1 has made room, and version 2 was rejected.
        with pytest.raises(RequestError, match=r"name one of \[2, 3, 4\]"):
            folder.catalog.rollback("a", None)


def test_a_hidden_name_keeps_its_files_and_returns_with_its_history(folder):
    for value in (1, 2):
        before = add(folder, "a", canonical(value), Origin.FLAG, str(value))
    assert not folder.catalog.hide("a", Origin.WATCH)
    assert folder.catalog.hide("a", Origin.FLAG)
    assert (folder.catalog.changes()[1], folder.catalog.hidden()) == ({"a": None}, {"a": before})
    for digest in before.digests:
        folder.store.collect(digest, folder.catalog.is_referenced)
        folder.store.verify(digest)
    with pytest.raises(NotFoundError):
        folder.catalog.rollback("a", None)
    assert add(folder, "a", canonical(2), Origin.FLAG, "2") == before

    folder.catalog.hide("a", Origin.FLAG)
    folder.catalog.remove("a", Origin.API)
    assert folder.catalog.hidden() == {}
    assert not any(map(folder.catalog.is_referenced, before.digests))


def assert_holds_what_revision_004_stored(folder):
    entries = folder.catalog.changes()[1]
    assert (entries["removed"], entries["flagged"].owner) == (None, Origin.FLAG)
    assert [version.number for version in entries["a"].versions] == [1, 2, 3]
    assert entries["a"].current.number == 2
    assert entries["pair"].current.adapter.made_from == "flagged@1+a@2"
    for digest in (digest for entry in entries.values() if entry for digest in entry.digests):
        folder.store.verify(digest)
    assert folder.catalog.rollback("a", None).current.number == 1
    assert add(folder, "removed", canonical(1)).current.number == 2


def test_a_store_with_catalog_004_opens_whole(tmp_path):
    path = shutil.copytree(ROOT / "tests" / "stores" / "format-1-catalog-004", tmp_path / "store")
    with open_store(path, "m", 5) as folder:
        assert_holds_what_revision_004_stored(folder)


def assert_holds_what_revision_008_stored(folder):
    catalog = folder.catalog
    entries, hidden = catalog.changes()[1], catalog.hidden()
    assert {name for name, entry in entries.items() if entry} == {"a", "flagged", "dora", "pair"}
    assert (list(hidden), entries["flagged"].owner) == (["hidden"], Origin.FLAG)
    assert entries["a"].release == Release({"next": 3}, {1: 10, 2: 90}, keep_loaded=True)
    staged = entries["a"].version("next")
    assert (staged.is_staged, staged.labels, staged.source) == (True, {"eval": "0.9"}, "upload")
    assert entries["dora"].current.adapter.is_scaled
    assert entries["pair"].current.adapter.made_from == "flagged@1+a@2"
    for entry in filter(None, (*entries.values(), *hidden.values())):
        for digest in entry.digests:
            folder.store.verify(digest)
    assert [key.name for key in catalog.keys.changes()[1].values()] == ["k"]
    assert len(catalog.events.read()) == 12
    assert catalog.totals.most_used(date.min, 5) == ["a"]
    assert add(folder, "a", canonical(2)).current.number == 2
    assert add(folder, "removed", canonical(1)).current.number == 2
    catalog.verdicts.write("ab", "exact")
    assert catalog.verdicts.read("ab") == "exact"


def test_a_store_with_catalog_008_opens_whole(tmp_path):
    path = shutil.copytree(ROOT / "tests" / "stores" / "format-1-catalog-008", tmp_path / "store")
    with open_store(path, "m", 5) as folder:
        assert_holds_what_revision_008_stored(folder)


def test_a_catalog_that_a_newer_release_has_upgraded_is_read_but_not_changed(folder):
    entry = add(folder, "a", canonical(1))
    with closing(sqlite3.connect(folder.path / "catalog.sqlite")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(OutageError, match="newer release"):
        folder.catalog.remove("a", Origin.API)
    assert folder.catalog.changes()[1] == {"a": entry}


def test_a_change_stands_although_the_catalog_cannot_be_read_afterwards(folder, monkeypatch):
    def fail(_):
        raise OutageError.of("the catalog's database")

    registry, entry = Registry([]), add(folder, "a", canonical(1))
    monkeypatch.setattr(folder.catalog, "changes", fail)
    asyncio.run(Follower(folder.catalog, registry, registry.apply).take_in("a", entry))
    assert registry.entries == {"a": entry}


def test_an_unexpected_error_in_one_watched_subfolder_spares_the_later_ones(tmp_path):
    added = []

    async def add_unless_first(name, *_, **__):
        if name == "a":
            raise MemoryError
        added.append(name)

    for name in "ab":
        (tmp_path / name).mkdir()
    errors = {}
    watcher = Watcher(tmp_path, SimpleNamespace(add=add_unless_first), errors, ())
    for now in (0, 5):
        asyncio.run(watcher.scan(now))
    assert (added, list(errors)) == (["b"], ["a"])


def test_an_older_replica_can_parse_newer_parts_and_keeps_their_files(folder):
    parts = [
        Adapter("l" * 64, Kind.LORA, "LORA", 1, rank=1, is_scaled=True),
        Adapter("r" * 64, Kind.TOKEN_ROWS, "LORA", 1, vocabulary=9, has_head=True),
        Adapter("t" * 64, Kind.TOKENIZER, "TOKENIZER", 1),
    ]
    assert folder.catalog.add("a", as_one(parts), Origin.API).current.adapter == as_one(parts)
    assert all(folder.catalog.is_referenced(part.digest) for part in parts)
    with closing(sqlite3.connect(folder.path / "catalog.sqlite")) as database:
        kind, recorded = database.execute("SELECT kind, parts FROM versions").fetchone()
    assert [kind, *(part["kind"] for part in json.loads(recorded))] == [
        *("embedding", "lora", "embedding", "embedding")
    ]
