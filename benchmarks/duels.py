"""Compares two sides in as many rounds as it takes to tell their ratio from a target."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean, stdev

from benchmarks import page

HEADINGS = ("Ratio", "Target", "Result")
Rate = Callable[[], float]
FEWEST_ROUNDS, _CLOSE_ENOUGH = 4, 0.015
# How long a duel may go on undecided. `--seconds` sets it.
SECONDS = 1200.0
# Student's t for 95%, by degrees of freedom. Between two entries the larger value serves.
_T = {3: 3.19, 4: 2.78, 5: 2.58, 6: 2.45, 8: 2.31, 11: 2.21, 15: 2.14, 30: 2.05}


@dataclass(frozen=True)
class Duel:
    """Each round gives one sample of either side."""

    ours: list[float]
    theirs: list[float]
    target: float
    # Whether the ratio is to stay below the target.
    is_cost: bool = False

    @property
    def ratio(self) -> float:
        return geometric_mean(self.ours) / geometric_mean(self.theirs)

    @property
    def interval(self) -> tuple[float, float]:
        logs = [math.log(a / b) for a, b in zip(self.ours, self.theirs, strict=True)]
        t = min(value for freedom, value in _T.items() if freedom < len(logs))
        margin = math.exp(t * stdev(logs) / math.sqrt(len(logs)))
        return self.ratio / margin, self.ratio * margin

    @property
    def is_met(self) -> bool | None:
        """None while the interval holds the target, unless it is under 3% wide."""
        low, high = self.interval
        is_decided = not low < self.target < high or high / self.ratio < 1 + _CLOSE_ENOUGH
        return (self.ratio >= self.target) != self.is_cost if is_decided else None

    @property
    def cells(self) -> list[str]:
        """For the columns in `HEADINGS`."""
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(self.ratio, *self.interval)
        result = "undecided" if self.is_met is None else page.verdict(self.is_met)
        return [ratio, f"{'at most ' * self.is_cost}{self.target:g}", result]


def duel(
    ours: Rate, theirs: Rate, target: float, fewest: int = FEWEST_ROUNDS, *, is_cost: bool = False
) -> Duel:
    """Every other round runs in reverse order, so that drift reaches both alike."""
    result, deadline = Duel([], [], target, is_cost), time.monotonic() + SECONDS
    sides = [(ours, result.ours), (theirs, result.theirs)]
    while len(result.ours) < fewest or (result.is_met is None and time.monotonic() < deadline):
        for rate, samples in sides:
            samples.append(rate())
        sides.reverse()
    print(*result.cells, f"{len(result.ours)} rounds", sep=" | ", flush=True)
    return result
