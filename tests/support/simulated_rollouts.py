"""Rollouts on made-up traffic, judged by the server's own test at the server's own pace."""

from dataclasses import dataclass

import numpy as np

from adapter_commons.catalog.plans import Plan, Rollout
from adapter_commons.catalog.tallies import GROUPS, Measure, Sums
from adapter_server.releases.evidence import Move, Step, judge

LOOK_SECONDS = 2
PLAN = Plan(version=2, hold_seconds=120, max_wait_seconds=600)


@dataclass(frozen=True)
class Behaviour:
    failures: float = 0.005
    mistakes: float = 0.02
    slowdown: float = 1
    # The share of good scores.
    liked: float = 0.8


@dataclass(frozen=True)
class Traffic:
    per_second: float = 25
    # With none, each request is drawn by itself. Else the n-th user sends 1/n as much as the first,
    # and each has their own prompts' length, mistakes and taste.
    users: int = 0
    rated: float = 0.1


@dataclass(frozen=True)
class Ending:
    move: Move
    step: int
    # How many requests the new version has had.
    requests: int


def simulate(seed, traffic, new, old=None, plan=PLAN):
    draw, had = np.random.default_rng(seed), 0
    users = _Users(draw, traffic.users)
    for step, share in enumerate(plan.steps[:-1]):
        rollout = Rollout(id=1, plan=plan, incumbent=1, started_by="", step=step, changed_at=0)
        sums, now = np.zeros((2, GROUPS, len(Measure), 3)), 0
        while True:
            now += LOOK_SECONDS
            point, group, habit = users.sample(draw.poisson(traffic.per_second * LOOK_SECONDS))
            for side, behaviour in enumerate((old or Behaviour(), new)):
                own = (point < share / 100) == side
                _add(sums[side], draw, group[own], habit[own], behaviour, traffic.rated)
                had += side * int(own.sum())
            move = judge(rollout, Step(*map(_tallies, sums)), now).move
            if move is Move.ADVANCE:
                break
            if move is not Move.WAIT:
                return Ending(move, step, had)
    return Ending(Move.ADVANCE, step + 1, had)


class _Users:
    def __init__(self, draw, count):
        self._draw, self._count, weights = draw, count, 1 / np.arange(1, count + 1)
        self._shares, self._traits = np.cumsum(weights) / weights.sum(), self._new(count)

    def sample(self, requests):
        if not self._count:
            return self._new(requests)
        chosen = np.searchsorted(self._shares, self._draw.random(requests))
        return tuple(trait[chosen] for trait in self._traits)

    def _new(self, count):
        draw = self._draw
        return draw.random(count), draw.integers(GROUPS, size=count), draw.normal(size=count)


def _add(sums, draw, group, habit, behaviour, rated):
    def chance(rate):
        return draw.random(len(group)) < rate

    mistake = chance(behaviour.mistakes * np.exp(habit - 0.5))
    failure = chance(behaviour.failures)
    served, slower = ~mistake & ~failure, np.log(behaviour.slowdown)
    observed = {
        Measure.MISTAKES: (mistake | True, mistake),
        Measure.FAILURES: (~mistake, failure),
        Measure.UNFINISHED: (served, chance(0.01 * np.exp(habit - 0.5))),
        Measure.FIRST_TOKEN: (served, slower - 2 + 0.6 * habit + draw.normal(0, 0.5, len(group))),
        Measure.PER_TOKEN: (served, slower - 4 + 0.1 * habit + draw.normal(0, 0.3, len(group))),
        Measure.FEEDBACK: (served & chance(rated), chance(behaviour.liked + 0.1 * habit)),
    }
    for measure, (counts, values) in observed.items():
        powers = values[counts, None].astype(float) ** np.arange(3)
        np.add.at(sums[:, list(Measure).index(measure)], group[counts], powers)


def _tallies(sums):
    return [dict(zip(Measure, map(Sums._make, group), strict=True)) for group in sums.tolist()]
