"""The rules of staging, aliases, splits, events and conditional changes, without an engine."""

import asyncio
from collections import Counter
from functools import partial
from itertools import product

import pytest

from adapter_commons.catalog import events
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import Arrival, Author, Update
from adapter_commons.errors import (
    ConflictError,
    NotFoundError,
    RequestError,
    StaleError,
    UnavailableError,
)
from adapter_commons.identity.callers import ADMIN
from adapter_commons.store.folder import open_store
from adapter_server.catalog_copy.registry import Registry
from adapter_server.releases.changes import Adding
from adapter_server.serving import version_stats
from adapter_server.serving.records import Account
from tests.support.memory_workers import manager_in_memory
from tests.unit.test_store import add, canonical


class Name:
    """The name `a` in a store that keeps three versions."""

    def __init__(self, folder):
        self.folder, self.catalog = folder, folder.catalog

    def add(self, value, author=None, **arrival):
        with self.folder.store.put(canonical(value)) as stored:
            return self.catalog.add(
                "a", stored, Origin.API, author=author, arrival=Arrival(**arrival)
            )

    def update(self, pin=None, author=None, **fields):
        return self.catalog.update("a", Update(**fields), pin, author)

    def registry(self):
        registry = Registry(["base"])
        registry.apply(self.catalog.changes()[1])
        return registry

    def answers(self, model="a", user=None):
        return self.registry().resolve(model, user=user)[0].number

    @property
    def kept(self):
        return [version.number for version in self.registry().entry("a").versions]


@pytest.fixture
def name(tmp_path):
    with open_store(tmp_path, "m", 3) as folder:
        yield Name(folder)


def test_a_staged_version_answers_only_by_its_number(name):
    assert name.add(1, activate=False).current is None
    with pytest.raises(NotFoundError, match="'a@1', or promote one"):
        name.answers()
    assert name.answers("a@1") == 1
    name.update(current=1)
    assert (
        len(name.add(2, activate=False).versions) == len(name.add(2, activate=False).versions) == 2
    )
    assert (name.answers(), name.answers("a@2")) == (1, 2)


def test_staging_never_pushes_out_the_live_version_or_the_way_back(name):
    name.add(1), name.add(2)
    for value in range(3, 6):
        name.add(value, activate=False)
    assert name.kept == [1, 2, 3, 4, 5]
    assert name.catalog.rollback("a", None).current.number == 1


def test_a_rollback_follows_what_was_live_and_passes_over_what_was_only_staged(name):
    name.add(1), name.add(2, activate=False), name.add(3, activate=False)
    name.update(current=3), name.update(current=2)
    assert [name.catalog.rollback("a", None).current.number for _ in range(2)] == [3, 1]
    with pytest.raises(RequestError, match="no version before"):
        name.catalog.rollback("a", None)


def test_versions_in_service_are_kept_and_cannot_be_retired(name):
    name.add(1), name.update(aliases={"old": 1})
    for value in range(2, 7):
        name.add(value)
    assert (name.kept, name.answers("a@old")) == ([1, 4, 5, 6], 1)
    name.update(traffic={5: 10, 6: 90})
    for pin, use in (("1", "aliases"), ("5", "in a split"), ("6", "is current")):
        with pytest.raises(ConflictError, match=use):
            name.catalog.retire("a", pin)
    name.catalog.retire("a", "4"), name.update(aliases={"old": None}), name.catalog.retire("a", "1")
    assert name.kept == [5, 6]


@pytest.mark.parametrize(
    ("end", "version"),
    [
        (lambda name: name.update(current=2), 2),
        (lambda name: name.add(3), 3),
        (lambda name: name.add(1), 1),
        (lambda name: name.catalog.rollback("a", None), 1),
        (lambda name: name.update(traffic=None), 1),
    ],
)
def test_what_ends_a_split(name, end, version):
    name.add(1), name.add(2, activate=False), name.update(traffic={1: 90, 2: 10})
    assert name.update(labels={"x": "y"}).release.traffic
    entry = end(name)
    assert (entry.release.traffic, entry.current.number) == ({}, version)


def test_a_split_is_fair_and_a_user_stays_in_a_share_that_grows(name):
    name.add(1), name.add(2, activate=False)

    def on_canary(share):
        name.update(traffic={1: 100 - share, 2: share})
        registry = name.registry()
        return {n for n in range(4000) if registry.resolve("a", user=f"u{n}")[0].number == 2}

    few, many = on_canary(10), on_canary(50)
    assert few < many and 340 < len(few) < 460 and 1900 < len(many) < 2100
    registry = name.registry()
    assert Counter(registry.resolve("a")[0].number for _ in range(200)).keys() == {1, 2}


@pytest.mark.parametrize(
    "fields",
    [{"traffic": {1: 60, 2: 30}}, {"traffic": {1: 50, 7: 50}}, {"aliases": {"prod": 7}}],
)
def test_an_update_is_made_whole_or_not_at_all(name, fields):
    name.add(1)
    before = name.add(2, activate=False)
    with pytest.raises((RequestError, NotFoundError)):
        name.update(current=2, labels={"x": "y"}, **fields)
    assert name.registry().entry("a") == before
    assert len(name.catalog.events.read()) == 2


def test_every_change_outdates_the_etag_even_one_that_is_undone(name):
    tags = [
        name.add(1).etag,
        name.update(aliases={"x": 1}).etag,
        name.update(aliases={"x": None}).etag,
    ]
    assert name.update(author=Author(ADMIN, [tags[-1]])).etag == tags[-1]
    stale = Author(ADMIN, tags[:2])
    for change in (
        lambda: name.add(2, stale),
        lambda: name.update(author=stale, keep_loaded=True),
        lambda: name.catalog.rollback("a", 1, stale),
        lambda: name.catalog.remove("a", Origin.API, stale),
    ):
        with pytest.raises(StaleError):
            change()
    with pytest.raises(StaleError, match="exists"):
        name.add(2, Author(ADMIN, only_new=True))
    name.catalog.remove("a", Origin.API, Author(ADMIN, ["*"]))
    assert name.add(1, Author(ADMIN, only_new=True)).etag not in tags


def test_events_name_the_actor_and_both_states_and_are_bounded_for_each_name(name, monkeypatch):
    add(name.folder, "flagged", canonical(1), Origin.FLAG, "one")
    add(name.folder, "flagged", canonical(1), Origin.FLAG, "one")
    name.catalog.hide("flagged", Origin.FLAG)
    name.add(1, Author(ADMIN), labels={"eval": "0.9"})
    found = name.catalog.events.read()
    assert [(e.actor, e.action) for e in found] == [
        ("flag", "add"),
        ("flag", "hide"),
        ("admin", "add"),
    ]
    assert (found[1].before["current"], found[1].after) == (1, None)
    assert (found[2].before, found[2].after["labels"]) == (None, {"1": {"eval": "0.9"}})
    monkeypatch.setattr(events, "KEPT_EVENTS", 3)
    for value in range(2, 8):
        name.add(value)
    assert [e.after["current"] for e in name.catalog.events.read("a")] == [5, 6, 7]
    assert len(name.catalog.events.read("flagged")) == 2


def test_a_change_whose_event_cannot_be_written_is_not_made(name, monkeypatch):
    name.add(1)
    monkeypatch.setattr(events, "record", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        name.add(2)
    assert name.kept == [1]


def test_warming_comes_before_the_change_and_a_failure_leaves_none(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, workers):
            warm = Adding(arrival=Arrival(warm=True))
            entry = await manager.changes.add_made("a", lambda: canonical(1), adding=warm)
            assert workers.held == {entry.current.adapter.digest}
            workers.failing = True
            with pytest.raises(UnavailableError):
                await manager.changes.add_made("a", lambda: canonical(2), adding=warm)
            assert manager.catalog.changes()[1] == {"a": entry}

    asyncio.run(run())


def test_adds_that_wait_to_be_warmed_hold_up_no_other_add(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _), asyncio.timeout(20):
            add, warm = manager.changes.add_made, Adding(arrival=Arrival(warm=True))
            await add("busy", lambda: canonical(0))
            with manager.leasing.lease("busy") as lease:
                async with lease.running():
                    waiting = asyncio.gather(
                        *(add(f"w{n}", partial(canonical, n), (), warm) for n in range(1, 7))
                    )
                    await asyncio.sleep(0.2)
                    await add("plain", lambda: canonical(9))
                    assert manager.registry.names == ["busy", "plain"]
            await waiting

    asyncio.run(run())


def test_a_refusal_counts_against_the_version_that_was_drawn(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            entry = await manager.changes.add_made("a", lambda: canonical(0))
            with pytest.raises(RequestError, match="one kind"):
                manager.leasing.lease("a+a", account=Account())
            assert manager.stats.versions.of(entry.current).errors == 1

    asyncio.run(run())


def test_a_kept_adapter_is_loaded_unasked_and_outlasts_others(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, workers):
            for value, name in enumerate("abcd"):
                await manager.changes.add_made(name, lambda value=value: canonical(value))
            digest = (await manager.changes.update("a", Update(keep_loaded=True))).digests[0]
            async with asyncio.timeout(10):
                while not workers.held:
                    await asyncio.sleep(0.02)
            for name in "bcdb":
                with manager.leasing.lease(name) as lease:
                    async with lease.running():
                        assert digest in workers.held and len(workers.held) == 2

    asyncio.run(run())


def test_only_versions_in_a_split_get_series_and_those_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(version_stats, "MAX_SERIES", 3)

    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):

            def series_after_requests():
                for model, user in product("ab", map(str, range(20))):
                    leasing = manager.leasing
                    with leasing.lease(model, user=user) as lease, leasing.counting(lease):
                        pass
                (family,) = manager.stats.versions._counters[0].collect()
                return {"@".join(sample.labels.values()) for sample in family.samples}

            for name, value in zip("aabb", range(4), strict=True):
                await manager.changes.add_made(name, lambda value=value: canonical(value))
            assert series_after_requests() == set()
            for name in "ab":
                await manager.changes.update(name, Update(traffic={1: 50, 2: 50}))
            assert series_after_requests() in ({"a@1", "a@2", f"b@{at}"} for at in (1, 2))
            await manager.changes.rollback("a", None)
            assert series_after_requests() == {"b@1", "b@2"}

    asyncio.run(run())
