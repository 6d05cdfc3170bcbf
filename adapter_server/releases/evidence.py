"""Decides from a step's figures whether a version is worse than the incumbent beyond chance.

The figures are looked at again and again, so an ordinary test would sooner or later stop any
version. The test here is a Bayes factor for Student's t, which Ville's inequality bounds over all
looks together. One user's requests resemble each other, so the spread is measured between the
groups of users, and not between requests.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from itertools import product
from math import exp, log, log1p, sqrt
from statistics import median_low
from typing import NamedTuple

from adapter_commons.catalog.plans import Plan, Rollout
from adapter_commons.catalog.tallies import Measure, Sums, Tally

# The most that chance may stop an equal version, over all measures, steps and looks.
FALSE_STOPS = 0.05
# The variance of the prior on the difference, in standard deviations of one observation.
_PRIOR = 1.0
# A difference of so many standard errors doubles the hold.
_SUSPICIOUS = 2
# Callers err and leave with both versions alike, so only a large gap is the version's doing.
_RATE_MARGIN = 0.05
_FEW_FAILURES = 3
# In groups of the median size.
_HEAVIEST = 3
# The requests of fewer users say nothing of the others'.
_FEW_USERS = 3
# A command that is running needs this long to take a step that is due.
_GRACE_SECONDS = 5
_WORDS = {
    Measure.FAILURES: "fails more often",
    Measure.MISTAKES: "refuses more requests",
    Measure.UNFINISHED: "is given up by more callers",
    Measure.FIRST_TOKEN: "is slower to its first token",
    Measure.PER_TOKEN: "is slower for each token",
    Measure.FEEDBACK: "gets worse feedback",
}
_SECONDS = (Measure.FIRST_TOKEN, Measure.PER_TOKEN)


class Move(Enum):
    WAIT = auto()
    ADVANCE = auto()
    WORSE = auto()
    TIME_OUT = auto()


@dataclass(frozen=True)
class Finding:
    move: Move
    # What it waits for, or why the traffic must go back.
    reason: str = ""


class Step(NamedTuple):
    """A tally for each group of the incumbent, and of the new version."""

    old: Sequence[Tally]
    new: Sequence[Tally]


@dataclass(frozen=True)
class _Sample:
    """A group counts for no more than a few usual ones, so that no busy user drowns the rest."""

    whole: Sums
    # The variance of the mean, by leaving out one group at a time.
    variance: float
    # How many groups of equal size it amounts to.
    groups: float

    @classmethod
    def of(cls, tallies: Sequence[Tally], measure: Measure) -> "_Sample | None":
        parts = [tally[measure] for tally in tallies if tally[measure].size]
        if len(parts) < 2:
            return None
        most = _HEAVIEST * median_low(part.size for part in parts)
        parts = [Sums(*(each * min(most / part.size, 1) for each in part)) for part in parts]
        whole = reduce(Sums.plus, parts)
        mean = whole.total / whole.size
        without = [(whole.total - part.total) / (whole.size - part.size) for part in parts]
        variance = sum((each - mean) ** 2 for each in without) * (len(parts) - 1) / len(parts)
        return cls(whole, variance, whole.size**2 / sum(part.size**2 for part in parts))

    @property
    def mean(self) -> float:
        return self.whole.total / self.whole.size


def judge(rollout: Rollout, step: Step, now: float, earlier: Sequence[Step] = ()) -> Finding:
    """The `earlier` steps are tested again, since feedback comes late."""
    plan, age, doubt = rollout.plan, now - rollout.changed_at, ""
    # The Bayes factor is two-sided, and only one side stops a rollout.
    needed = log(len(_WORDS) * sum(share < 100 for share in plan.steps) / (2 * FALSE_STOPS))
    for each, measure in product([*earlier, step], _WORDS):
        if (theirs := _Sample.of(each.old, measure)) and (ours := _Sample.of(each.new, measure)):
            t, evidence = _test(theirs, ours, _excess(measure, ours.mean - theirs.mean, plan))
            if evidence >= needed:
                return Finding(Move.WORSE, _in_words(plan, each, measure))
            if t >= _SUSPICIOUS and age <= 2 * plan.hold_seconds:
                doubt = f"more time, to see whether {_in_words(plan, each, measure)}"
    lack = _many_failures(plan, step) or ("" if plan.allow_no_evidence else _lack(rollout, step))
    if age > plan.hold_seconds * (2 if doubt else 1) + plan.max_wait_seconds + _GRACE_SECONDS:
        return Finding(Move.TIME_OUT, f"it waited too long for {lack or 'its command to go on'}")
    if age < plan.hold_seconds:
        lack = ", and ".join(filter(None, ["the end of the hold", lack]))
    return Finding(Move.WAIT, lack or doubt) if lack or doubt else Finding(Move.ADVANCE)


def _excess(measure: Measure, difference: float, plan: Plan) -> float:
    """By how much the new version is worse than it may be."""
    if measure in _SECONDS:
        return difference - log1p(plan.max_latency_increase)
    if measure in (Measure.MISTAKES, Measure.UNFINISHED):
        return difference - _RATE_MARGIN
    return -difference if measure is Measure.FEEDBACK else difference


def _test(old: _Sample, new: _Sample, excess: float) -> tuple[float, float]:
    """Student's t, and the logarithm of the Bayes factor."""
    both = old.whole.plus(new.whole)
    spread = both.squares / both.size - (both.total / both.size) ** 2
    if excess <= 0 or spread <= 1e-12:
        return 0, 0
    # A few observations may all be equal by chance, so none counts as surer than the pooled ones.
    variances = [(max(each.variance, spread / each.whole.size), each) for each in (old, new)]
    variance = sum(own for own, _ in variances)
    freedom = variance**2 / sum(own**2 / max(each.groups - 1, 1e-9) for own, each in variances)
    squared, gain = excess**2 / variance, 1 + _PRIOR * spread / variance
    ratio = log1p(squared / freedom) - log1p(squared / freedom / gain)
    return sqrt(squared), ((freedom + 1) * ratio - log(gain)) / 2


def _many_failures(plan: Plan, step: Step) -> str:
    """The failures of a few users prove nothing, but no rollout may go on over them."""
    theirs, ours = (_sums(groups, Measure.FAILURES) for groups in step)
    if ours.total < _FEW_FAILURES or (ours.mean or 0) - (theirs.mean or 0) <= _RATE_MARGIN:
        return ""
    return f"fewer failures, as {_in_words(plan, step, Measure.FAILURES)}"


def _lack(rollout: Rollout, step: Step) -> str:
    plan, missing = rollout.plan, []
    for number, groups in zip((rollout.incumbent, plan.version), step, strict=True):
        ends = (tally[Measure.UNFINISHED] for tally in groups)
        answers = [each.size - each.total for each in ends if each.size > each.total]
        if (more := plan.min_requests - sum(answers)) > 0:
            missing.append(f"{more:.0f} more answers from version {number}")
        elif len(answers) < min(_FEW_USERS, plan.min_requests):
            missing.append(f"more users on version {number}")
        if (more := plan.min_feedback - _sums(groups, Measure.FEEDBACK).size) > 0:
            missing.append(f"{more:.0f} more scores for version {number}")
    return " and ".join(missing)


def _sums(groups: Sequence[Tally], measure: Measure) -> Sums:
    return reduce(Sums.plus, (tally[measure] for tally in groups), Sums())


def _in_words(plan: Plan, step: Step, measure: Measure) -> str:
    def shown(sums: Sums) -> str:
        mean, size = sums.mean or 0, f"in {sums.size:.0f}"
        if measure in _SECONDS:
            return f"{1000 * exp(mean):,.1f} ms {size} requests"
        return (
            f"{mean:.3g} {size} scores"
            if measure is Measure.FEEDBACK
            else f"{mean:.1%} {size} requests"
        )

    theirs, ours = (shown(_sums(groups, measure)) for groups in step)
    return f"version {plan.version} {_WORDS[measure]}: {ours} against {theirs}"
