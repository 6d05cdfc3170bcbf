"""The difference between two models on the same rows, and what it shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist, fmean

from adapter_commons.catalog.comparisons import (
    MAX_ROWS_NAMED,
    MEASURES,
    MIN_ROWS,
    Difference,
    Verdict,
    WorseRow,
)
from adapter_server.compare.measures import Observation

# The most that chance may call an equal model worse, over all measures and models.
_FALSE_ALARMS = 0.025
# Two runs of one model differ by less, since their batches differ.
_NOISE = 1e-4
# Whoever allows a loss that is higher by 0.1 expects a rate to fall by about a point.
_LOSS_PER_RATE = 10
# By line.
Observations = Mapping[int, Observation]
_Value = tuple[float, int]


@dataclass(frozen=True)
class Margins:
    """By how much a model may be worse."""

    loss: float | None = None
    rate: float | None = None

    def of(self, name: str, *, is_beside_accuracy: bool) -> float | None:
        """None if the measure decides nothing."""
        if name in ("loss", "row_loss"):
            # DPO raises the loss on chosen answers, and a classifier's rises with its confidence.
            return self.loss if is_beside_accuracy else self.loss or 0
        if name == "failed":
            return 0
        margin = (self.loss or 0) / _LOSS_PER_RATE if self.rate is None else self.rate
        return margin if MEASURES[name].sign else None


def mean(values: Sequence[_Value]) -> float:
    return sum(total for total, _ in values) / sum(size for _, size in values)


def paired(old: Observations, new: Observations) -> dict[str, dict[int, tuple[_Value, _Value]]]:
    """By measure and line, in the order of `MEASURES`."""
    found: dict[str, dict[int, tuple[_Value, _Value]]] = {name: {} for name in MEASURES}
    has_failures = any(bool(old[line].refusal) != bool(new[line].refusal) for line in old)
    for line, theirs in old.items():
        ours = new[line]
        for name in theirs.values.keys() & ours.values.keys():
            found[name][line] = theirs.values[name], ours.values[name]
        if has_failures:
            found["failed"][line] = (bool(theirs.refusal), 1), (bool(ours.refusal), 1)
        if theirs.answer is not None and ours.answer is not None:
            found["agreement"][line] = (1, 1), (theirs.answer == ours.answer, 1)
    sizes = [size for (_, size), _ in found["loss"].values()]
    # A few long rows would hide what happens to all the others.
    if 2 * sum(sizes) ** 2 < len(sizes) * sum(size**2 for size in sizes):
        found["row_loss"] = {
            line: ((mean([theirs]), 1), (mean([ours]), 1))
            for line, (theirs, ours) in found["loss"].items()
        }
    return {name: rows for name, rows in found.items() if rows}


def differences(
    old: Observations, new: Observations, margins: Margins, rivals: int = 1
) -> tuple[list[Difference], float]:
    """Also gives the intervals' confidence. `rivals` models are compared with the incumbent."""
    pairs = paired(old, new)
    is_beside = any(old[line].has_accuracy for line in pairs.get("loss", ()))
    allowed = {name: margins.of(name, is_beside_accuracy=is_beside) for name in pairs}
    tests = rivals * sum(margin is not None for margin in allowed.values())
    tail, found = _FALSE_ALARMS / max(tests, 1), []
    for name, rows in pairs.items():
        theirs, ours = zip(*rows.values(), strict=True)
        estimate = _rates if MEASURES[name].is_rate else _means
        interval = estimate(theirs, ours, tail) if len(rows) >= MIN_ROWS else None
        verdict = _verdict(interval, MEASURES[name].sign, allowed[name])
        both = {"incumbent": mean(theirs), "value": mean(ours)}
        found.append(
            Difference(measure=name, rows=len(rows), **both, interval=interval, verdict=verdict)
        )
    return found, 1 - 2 * tail


def overall(verdicts: Sequence[Verdict | None]) -> Verdict:
    """The first of worse, better and a tie that any measure shows."""
    return next((each for each in Verdict if each in verdicts), Verdict.TOO_FEW_ROWS)


def worst_rows(old: Observations, new: Observations, found: Sequence[Difference]) -> list[WorseRow]:
    """By a measure that is worse, or else by the finest one."""
    signed = [each for each in found if MEASURES[each.measure].sign]
    if not signed:
        return []
    chosen = min(signed, key=lambda d: (d.verdict != Verdict.WORSE, MEASURES[d.measure].is_rate))
    name = chosen.measure
    rows = [
        WorseRow(line=line, measure=name, incumbent=mean([theirs]), value=mean([ours]))
        for line, (theirs, ours) in paired(old, new)[name].items()
    ]
    gains = [(MEASURES[name].sign * (r.value - r.incumbent), r.line, r) for r in rows]
    return [row for gain, _, row in sorted(gains) if gain < -_NOISE][:MAX_ROWS_NAMED]


def _verdict(
    interval: tuple[float, float] | None, sign: int, margin: float | None
) -> Verdict | None:
    if margin is None:
        return None
    if interval is None:
        return Verdict.TOO_FEW_ROWS
    least, most = sorted(sign * end for end in interval)
    if most < -max(margin, _NOISE):
        return Verdict.WORSE
    return Verdict.BETTER if least > _NOISE else Verdict.TIE


def _rates(old: Sequence[_Value], new: Sequence[_Value], tail: float) -> tuple[float, float]:
    """Bonett and Price's interval, which has a width even if the models agree on every row."""
    changes, rows = [ours[0] - theirs[0] for theirs, ours in zip(old, new, strict=True)], len(old)
    up, down = ((changes.count(change) + 1) / (rows + 2) for change in (1, -1))
    half = NormalDist().inv_cdf(1 - tail) * sqrt((up + down - (up - down) ** 2) / (rows + 2))
    return max(up - down - half, -1), min(up - down + half, 1)


def _means(old: Sequence[_Value], new: Sequence[_Value], tail: float) -> tuple[float, float]:
    """By leaving out one row at a time, since the tokens of a row are not independent."""

    def without_each(values: Sequence[_Value]) -> list[float]:
        total, size = map(sum, zip(*values, strict=True))
        return [(total - own) / (size - count) for own, count in values]

    found = [b - a for a, b in zip(without_each(old), without_each(new), strict=True)]
    centre, freedom = fmean(found), len(found) - 1
    error = sqrt(freedom * fmean((each - centre) ** 2 for each in found))
    difference, half = mean(new) - mean(old), student(tail, freedom) * error
    return difference - half, difference + half


def student(tail: float, freedom: int) -> float:
    """The value that Student's t exceeds with that probability, by Cornish and Fisher's series."""
    z = NormalDist().inv_cdf(1 - tail)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / float(freedom) ** power for power, term in enumerate(terms, 1))
