"""The rule of `apply`, and the life of drafts."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest

from adapter_commons.catalog import drafts
from adapter_commons.catalog.declarations import Terms, declared
from adapter_commons.catalog.drafts import Draft
from adapter_commons.catalog.records import History
from adapter_commons.catalog.requests import Author, Declaration
from adapter_commons.errors import ConflictError, NotFoundError, RequestError
from adapter_commons.identity.adapter import Adapter, Kind
from adapter_commons.identity.callers import ADMIN, Caller
from adapter_commons.identity.keys import Key
from adapter_commons.store.folder import open_store
from adapter_server.releases.differences import difference
from tests.unit.test_store import canonical

MARKS = [letter * 64 for letter in "abcdef01"]
DRAFTS = {mark: Draft(Adapter(mark[::-1], Kind.SOFT_PROMPT, "", 1), "upload") for mark in MARKS}
TERMS = Terms(ADMIN, False, 3, "weights", 0, lambda _: True)
NEW = History(None, 0, None)


def after(history, current, *candidates, drafts=DRAFTS, **terms):
    wanted = Declaration(current=current, candidates=candidates)
    return declared("a", history, wanted, drafts, replace(TERMS, **terms))


@pytest.mark.parametrize("seed", range(10))
def test_any_state_comes_to_match_at_once_and_no_number_changes_its_weights(seed):
    numbers, history, meanings = random.Random(seed), NEW, {}
    for _ in range(60):
        marks, prune = numbers.sample(MARKS, numbers.randint(1, 3)), numbers.random() < 0.3
        aliases = numbers.sample([["p"], ["q", "r"], [], []], len(marks))
        entries = [
            {"mark": mark, "aliases": own, "labels": {"n": str(numbers.randrange(2))}}
            for mark, own in zip(marks, aliases, strict=True)
        ]
        for candidate in entries[1:]:
            candidate["traffic"] = numbers.choice([0, 10, 33.3])
        with suppress(ConflictError):
            history = after(history, *entries, prune=prune)
            entry = history.entry
            assert after(history, *entries, prune=prune, drafts={}) == history
            assert entry.current.mark == marks[0]
            by_mark = {version.mark: version for version in entry.versions}
            for each in entries:
                version = by_mark[each["mark"]]
                assert version.labels == each["labels"]
                assert all(entry.version(alias) is version for alias in each["aliases"])
                if share := each.get("traffic"):
                    assert entry.release.traffic[version.number] == share
            assert sum(entry.release.traffic.values()) in (0, pytest.approx(100))
            for version in entry.versions:
                assert meanings.setdefault(version.number, version.mark) == version.mark
            assert len(entry.versions) <= 3 + 3 + 2
    assert len(meanings) > len(MARKS)


def test_keep_versions_pushes_out_the_oldest_and_the_difference_says_so():
    history = NEW
    for mark in MARKS[:4]:
        before, history = history, after(history, {"mark": mark})
    lines = ["delete version 1", "add version 4 from 'runs/d'", "current: 3 -> 4"]
    assert difference(before, history, {MARKS[3]: "runs/d"}) == lines
    assert history.entry.rollback_target(None).number == 3


def test_what_cannot_be_meant_is_refused():
    history = after(NEW, {"mark": MARKS[0]})
    for entries, kind, words in (
        ([{"version": 2}], NotFoundError, "no version 2"),
        ([{"version": 1, "digest": "f" * 8}], NotFoundError, "with that digest"),
        ([{"version": 1}, {"mark": MARKS[0]}], RequestError, "the same weights"),
        ([None, {"mark": MARKS[1]}], ConflictError, "only candidates"),
        ([{"mark": mark} for mark in MARKS[:5]], ConflictError, "4 staged versions"),
    ):
        with pytest.raises(kind, match=words):
            after(history, *entries)


def test_a_draft_keeps_its_files_for_a_day_and_within_its_keys_quota(tmp_path, monkeypatch):
    with open_store(tmp_path, "m", 5) as folder:
        catalog, digests = folder.catalog, []
        for at in range(3):
            with folder.store.put(canonical(at)) as stored:
                key = Key(name="a", prefix="a/", max_bytes=2 * stored.size_bytes, created_at=0)
                monkeypatch.setattr(drafts.time, "time", lambda at=at: at)
                catalog.drafts.put("a/x", MARKS[at], Draft(stored, "upload"), Caller("a", key))
                digests.append(stored.digest)
        assert (list(catalog.drafts.read("a/")), catalog.drafts.read("b/")) == (MARKS[1:3], {})
        assert list(map(catalog.is_referenced, digests)) == [False, True, True]
        monkeypatch.setattr(drafts.time, "time", lambda: drafts.KEPT_SECONDS + 2)
        assert catalog.drafts.expire() == {digests[1]}
        assert list(map(catalog.is_referenced, digests)) == [False, False, True]


def test_no_version_is_made_of_a_draft_that_has_gone_since_the_plan(tmp_path):
    with open_store(tmp_path, "m", 5) as folder, pytest.raises(ConflictError, match="expired"):
        folder.catalog.declare("a", lambda was: after(was, {"mark": MARKS[0]}), Author(ADMIN))


def test_a_quota_on_names_bounds_drafts_too_and_a_purge_takes_the_admins(tmp_path):
    tenant = Caller("a", Key(name="a", prefix="a/", max_adapters=1, created_at=0))
    with open_store(tmp_path, "m", 2) as folder:
        catalog = folder.catalog
        for mark in MARKS:
            catalog.drafts.put("a/x", mark, DRAFTS[mark], tenant)
        assert len(catalog.drafts.read("a/")) == 3
        for name, mark in zip(("a/x", "b/x"), MARKS, strict=False):
            catalog.drafts.put(name, mark, DRAFTS[mark], ADMIN)
        catalog.erasure.erase("a/", "admin")
        assert (catalog.drafts.read("a/"), list(catalog.drafts.read(""))) == ({}, MARKS[1:2])
