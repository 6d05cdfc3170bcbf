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
from math import exp, log, log1p, sqrt

from adapter_commons.catalog.plans import Plan, Rollout
from adapter_commons.catalog.tallies import Measure, Sums, Tally, added_up

# The most that chance may stop an equal version, over all measures, steps and looks.
FALSE_STOPS = 0.05
# The variance of the prior on the difference, in standard deviations of one observation.
_PRIOR = 1.0
# A difference of so many standard errors doubles the hold.
_SUSPICIOUS = 2
# Callers err with both versions alike, so only a version that refuses far more is to blame.
_MISTAKES_MARGIN = 0.05
# The requests of fewer users say nothing of the others'.
_FEW_USERS = 3
# A command that is running needs this long to take a step that is due.
_GRACE_SECONDS = 5
_WORDS = {
    Measure.FAILURES: "fails more often",
    Measure.MISTAKES: "refuses more requests",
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


@dataclass(frozen=True)
class _Sample:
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
        whole = reduce(Sums.plus, parts)
        mean = whole.total / whole.size
        without = [(whole.total - part.total) / (whole.size - part.size) for part in parts]
        variance = sum((each - mean) ** 2 for each in without) * (len(parts) - 1) / len(parts)
        return cls(whole, variance, whole.size**2 / sum(part.size**2 for part in parts))

    @property
    def mean(self) -> float:
        return self.whole.total / self.whole.size


def judge(rollout: Rollout, old: Sequence[Tally], new: Sequence[Tally], now: float) -> Finding:
    """`old` and `new` have a tally for each group of the incumbent and of the new version."""
    plan, age = rollout.plan, now - rollout.changed_at
    # The Bayes factor is two-sided, and only one side stops a rollout.
    needed = log(len(_WORDS) * sum(step < 100 for step in plan.steps) / (2 * FALSE_STOPS))
    doubt = ""
    for measure, words in _WORDS.items():
        if (theirs := _Sample.of(old, measure)) and (ours := _Sample.of(new, measure)):
            t, evidence = _test(theirs, ours, _excess(measure, ours.mean - theirs.mean, plan))
            figures = f"{_shown(measure, ours)} against {_shown(measure, theirs)}"
            if evidence >= needed:
                return Finding(Move.WORSE, f"version {plan.version} {words}: {figures}")
            if t >= _SUSPICIOUS:
                doubt = f"more time, to see whether version {plan.version} {words}: {figures}"
    lack = "" if plan.allow_no_evidence else _lack(rollout, old, new)
    if age > 2 * plan.hold_seconds:
        doubt = ""
    if age > plan.hold_seconds * (2 if doubt else 1) + plan.max_wait_seconds + _GRACE_SECONDS:
        return Finding(Move.TIME_OUT, f"it waited too long for {lack or 'its command to go on'}")
    if age < plan.hold_seconds:
        lack = ", and ".join(filter(None, ["the end of the hold", lack]))
    return Finding(Move.WAIT, lack or doubt) if lack or doubt else Finding(Move.ADVANCE)


def _excess(measure: Measure, difference: float, plan: Plan) -> float:
    """By how much the new version is worse than it may be."""
    if measure in _SECONDS:
        return difference - log1p(plan.max_latency_increase)
    if measure is Measure.MISTAKES:
        return difference - _MISTAKES_MARGIN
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


def _lack(rollout: Rollout, old: Sequence[Tally], new: Sequence[Tally]) -> str:
    plan, missing = rollout.plan, []
    for number, groups in ((rollout.incumbent, old), (plan.version, new)):
        whole, failures = added_up(*groups), _Sample.of(groups, Measure.FAILURES)
        served = whole[Measure.FAILURES].size - whole[Measure.FAILURES].total
        if (more := plan.min_requests - served) > 0:
            missing.append(f"{more:.0f} more answers from version {number}")
        elif (failures.groups if failures else 1) < min(_FEW_USERS, plan.min_requests / 4):
            missing.append(f"more users on version {number}")
        if (more := plan.min_feedback - whole[Measure.FEEDBACK].size) > 0:
            missing.append(f"{more:.0f} more scores for version {number}")
    return " and ".join(missing)


def _shown(measure: Measure, sample: _Sample) -> str:
    size = f"in {sample.whole.size:.0f}"
    if measure in _SECONDS:
        return f"{1000 * exp(sample.mean):.3g} ms {size} requests"
    if measure is Measure.FEEDBACK:
        return f"{sample.mean:.3g} {size} scores"
    return f"{sample.mean:.1%} {size} requests"
