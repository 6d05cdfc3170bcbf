"""Rollbacks, hidden names, and changes whose sequel fails."""

import asyncio
from types import SimpleNamespace

import pytest
import sqlalchemy

from adapter_commons.catalog.records import Origin
from adapter_commons.errors import NotFoundError, OutageError, RequestError
from adapter_commons.identity.adapter import Adapter, Kind, as_one
from adapter_commons.store.folder import open_store
from adapter_server.catalog_copy.follower import Follower
from adapter_server.catalog_copy.registry import Registry
from adapter_server.releases.watch import Watcher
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


def test_the_parts_of_any_kind_are_found_through_an_index(folder):
    parts = [Adapter("l" * 64, Kind.LORA, "LORA", 1), Adapter("t" * 64, Kind.TOKENIZER, "", 1)]
    assert folder.catalog.add("a", as_one(parts), Origin.API).current.adapter == as_one(parts)
    plans = []

    def explain(_connection, cursor, statement, parameters, *_):
        if "LIKE" in statement:
            plans.append(cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters).fetchone())

    sqlalchemy.event.listen(folder.catalog.database.engine, "before_cursor_execute", explain)
    assert all(folder.catalog.is_referenced(part.digest) for part in parts)
    assert ["ix_versions_with_parts" in plan[-1] for plan in plans] == [True, True]
