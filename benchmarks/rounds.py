"""Measures sides in turn, so that a machine's drift reaches all of them alike."""

import time
from collections.abc import Callable, Hashable, Mapping
from statistics import median
from typing import TypeVar

KeyT = TypeVar("KeyT", bound=Hashable)
ROUNDS = 5
# A side that has taken this long sits out the later rounds.
SECONDS_PER_SIDE = 15


class Medians(dict[KeyT, float]):
    def __init__(self, samples: Mapping[KeyT, list[float]]) -> None:
        super().__init__({side: median(values) for side, values in samples.items()})
        self._samples = samples

    def ratio(self, side: KeyT, other: KeyT) -> float:
        """The median over the rounds that both ran. Drift between rounds cancels out."""
        pairs = zip(self._samples[side], self._samples[other], strict=False)
        return median(ours / theirs for ours, theirs in pairs)


def alternate(
    sides: Mapping[KeyT, Callable[[], float]],
    rounds: int = ROUNDS,
    seconds_per_side: float = SECONDS_PER_SIDE,
) -> Medians[KeyT]:
    """Each side's median. Every other round runs in reverse order."""
    samples: dict[KeyT, list[float]] = {side: [] for side in sides}
    spent = dict.fromkeys(sides, 0.0)
    for number in range(rounds):
        for side in list(sides)[:: -1 if number % 2 else 1]:
            if spent[side] < seconds_per_side:
                started = time.monotonic()
                samples[side].append(sides[side]())
                spent[side] += time.monotonic() - started
                print(f"round {number + 1}, {side}: {samples[side][-1]:.4g}", flush=True)
    return Medians(samples)
