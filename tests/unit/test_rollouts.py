"""The rules of a rollout, and the test that judges it, without an engine."""

import asyncio
from functools import partial

import pytest

from adapter_commons.catalog.plans import Plan, Stage
from adapter_commons.catalog.requests import Arrival, Author, Update
from adapter_commons.catalog.tallies import Cell, Measure, Sums
from adapter_commons.errors import ConflictError, NotFoundError
from adapter_commons.identity.callers import ADMIN
from adapter_server.releases.changes import Adding
from adapter_server.releases.evidence import FALSE_STOPS, Move
from adapter_server.serving.canaries import tally_of
from adapter_server.serving.records import Account, Fault, Run
from tests.support.memory_workers import manager_in_memory
from tests.support.simulated_rollouts import PLAN, Behaviour, Traffic, simulate
from tests.unit.test_store import canonical

AUTHOR = Author(ADMIN)
AT_ONCE = Plan(version=2, steps=(50, 75, 100), hold_seconds=0, min_requests=8)
SHORT = PLAN.model_copy(update={"hold_seconds": 20})


async def with_versions(manager, count=2):
    for value in range(count):
        adding = Adding(AUTHOR, Arrival(activate=not value))
        await manager.changes.add_made("a", partial(canonical, value), adding=adding)


def serve(manager, users, faults=None):
    """`faults` is by version. Gives each reply's version, by its id."""
    replies = {}
    for user in users:
        with manager.leasing.lease("a", user=user) as lease, manager.leasing.counting(lease):
            lease.account.runs.append(partial(Run, 1, 1, 0.1))
            lease.account.fail((faults or {}).get(lease.versions[0].number, Fault.NONE))
            replies[manager.ratings.reply_id("cmpl-a", lease)] = lease.versions[0].number
    return replies


async def check_the_whole_fleet_is_judged(one, other):
    """Both are managers of one store."""
    await with_versions(one)
    id = (await one.rollouts.start("a", AT_ONCE, AUTHOR)).release.rollout.id
    assert (await one.rollouts.advance("a", id, AUTHOR)).release.traffic == {1: 50, 2: 50}
    await other.follower.sync()
    serve(other, map(str, range(60)))
    await other.canaries.write()
    # Of two commands that find the step due, only one takes it.
    await asyncio.gather(*(each.rollouts.advance("a", id, AUTHOR) for each in (one, other)))
    assert (await one.rollouts.advance("a", id, AUTHOR)).release.traffic == {1: 25, 2: 75}

    await other.follower.sync()
    with other.leasing.lease("a@2") as lease:
        reply = other.ratings.reply_id("cmpl-a", lease)
    rated = await asyncio.gather(*(each.ratings.rate(reply, 1, ADMIN) for each in (one, other)))
    assert sorted(each.is_new for each in rated) == [False, True]

    serve(other, map(str, range(60)), {2: Fault.FAILURE})
    await other.canaries.write()
    ended = (await one.rollouts.advance("a", id, AUTHOR)).release
    assert (ended.rollout.state, ended.traffic) == (Stage.WORSE, {})
    assert sum(each.requests for each in (await one.figures.over_time("a", ADMIN)).data) == 120
    await one.changes.remove("a@2")
    assert list((await one.figures.window(one.registry.entry("a"), "")).groups) == [1]
    with pytest.raises(NotFoundError):
        await other.ratings.rate(reply, 1, ADMIN)


def test_the_whole_fleet_is_judged(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (one, _), manager_in_memory(tmp_path) as (two, _):
            await check_the_whole_fleet_is_judged(one, two)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("change", "state", "traffic"),
    [
        (lambda c: c.update("a", Update(aliases={"x": 3}, keep_loaded=True)), Stage.RUNNING, 2),
        (lambda c: c.remove("a@3"), Stage.RUNNING, 2),
        (lambda c: c.update("a", Update(traffic={1: 10, 2: 80, 3: 10})), Stage.OVERTAKEN, 3),
        (lambda c: c.update("a", Update(current=3)), Stage.OVERTAKEN, 0),
        (lambda c: c.rollback("a", None), Stage.OVERTAKEN, 0),
        (lambda c: c.unload("a"), Stage.STOPPED, 0),
    ],
)
def test_only_a_change_that_moves_the_traffic_ends_a_rollout(tmp_path, change, state, traffic):
    async def run():
        async with manager_in_memory(tmp_path, keep=5) as (manager, _):
            await with_versions(manager, 3)
            await manager.rollouts.start("a", AT_ONCE, AUTHOR)
            with pytest.raises(ConflictError, match="has a rollout with version 2"):
                await manager.rollouts.start("a", Plan(version=3), AUTHOR)
            await change(manager.changes)
            return manager.catalog.histories()["a"].kept.release

    release = asyncio.run(run())
    assert (release.rollout.state, len(release.traffic)) == (state, traffic)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(Fault.NONE, "more users on version 2"), (Fault.FAILURE, "fewer failures")],
)
def test_one_user_neither_stops_nor_advances_a_rollout(tmp_path, monkeypatch, fault, reason):
    monkeypatch.setattr("adapter_server.releases.figures._PATIENCE_SECONDS", 60)

    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            await with_versions(manager)
            id = (await manager.rollouts.start("a", AT_ONCE, AUTHOR)).release.rollout.id
            drawn = {
                user: manager.registry.resolve("a", user=user)[0].number
                for user in map(str, range(60))
            }
            unlucky = next(user for user in drawn if drawn[user] == 2)
            serve(manager, [user for user in drawn if drawn[user] == 1])
            serve(manager, [unlucky] * 50)
            serve(manager, [unlucky] * 50, {2: fault})
            entry = await manager.rollouts.advance("a", id, AUTHOR)
            return await manager.descriptions.with_figures(entry, ADMIN)

    found = asyncio.run(run())
    assert (found.traffic, found.rollout.step) == ({1: 50, 2: 50}, 0)
    assert found.waiting_for.startswith(reason)


def test_feedback_on_an_earlier_step_is_judged(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            await with_versions(manager)
            id = (await manager.rollouts.start("a", AT_ONCE, AUTHOR)).release.rollout.id
            replies = serve(manager, map(str, range(60)))
            assert (await manager.rollouts.advance("a", id, AUTHOR)).release.rollout.step == 1
            serve(manager, map(str, range(60)))
            for reply, number in replies.items():
                await manager.ratings.rate(reply, number == 1, ADMIN)
            return (await manager.rollouts.advance("a", id, AUTHOR)).release.rollout

    assert "gets worse feedback" in asyncio.run(run()).reason


def test_a_wait_for_a_slot_is_not_the_versions_and_a_caller_who_left_got_no_answer():
    run = Run(1, 1, first_token_s=3, waited_s=2, has_ended=False)
    tally = tally_of(Account(runs=[lambda: run]).close())
    assert (tally[Measure.FIRST_TOKEN], tally[Measure.UNFINISHED]) == (Sums.of(0), Sums.of(1))


def test_figures_and_ratings_are_dropped_after_a_week(tmp_path):
    async def run():
        async with manager_in_memory(tmp_path) as (manager, _):
            await with_versions(manager)
            figures, week = manager.catalog.figures, 7 * 24 * 60
            for minute in (0, 1, week + 1):
                cell = Cell("a", 1, 1, 0, minute)
                figures.add({cell: {Measure.MISTAKES: Sums.of(0)}}, minute)
            return figures.over_time("a"), figures.window("a", None)

    (_, periods), window = asyncio.run(run())
    assert [tally[Measure.MISTAKES].size for tally in periods.values()] == [1, 1]
    assert window.groups[1][0][Measure.MISTAKES].size == 3


@pytest.mark.parametrize("users", [0, 2000])
def test_chance_seldom_stops_an_equal_version_and_a_bad_one_is_stopped(users):
    def endings(runs, new):
        return [simulate(seed, Traffic(100, users), new, plan=SHORT) for seed in range(runs)]

    assert sum(each.move is Move.WORSE for each in endings(60, Behaviour())) < 60 * FALSE_STOPS
    for bad in (Behaviour(failures=0.3), Behaviour(slowdown=2), Behaviour(liked=0.1)):
        assert {each.move for each in endings(5, bad)} == {Move.WORSE}
