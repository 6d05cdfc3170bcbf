"""Sums of observations, which replicas can add up without sending the observations."""

import hashlib
import random
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

GROUPS = 32


def group_of(user: str | None) -> int:
    """A split's requests are counted in groups, and all those of one user in the same group."""
    if not user:
        return random.randrange(GROUPS)
    return hashlib.sha256(user.encode(errors="replace")).digest()[0] % GROUPS


class Measure(StrEnum):
    # Each of these four is 1 or 0 for a request.
    MISTAKES = "mistakes"
    FAILURES = "failures"
    UNFINISHED = "unfinished"
    CUT_OFF = "cut_off"
    # Logarithms of seconds, so that one very slow request does not decide.
    FIRST_TOKEN = "first_token"
    PER_TOKEN = "per_token"
    FEEDBACK = "feedback"


class Sums(NamedTuple):
    size: float = 0
    total: float = 0
    squares: float = 0

    @classmethod
    def of(cls, value: float) -> "Sums":
        return cls(1, value, value * value)

    def plus(self, other: "Sums") -> "Sums":
        return Sums(self.size + other.size, self.total + other.total, self.squares + other.squares)

    @property
    def mean(self) -> float | None:
        return self.total / self.size if self.size else None


Tally = Mapping[Measure, Sums]


def added_up(*tallies: Tally) -> dict[Measure, Sums]:
    """It has every measure."""
    found = dict.fromkeys(Measure, Sums())
    for tally in tallies:
        for measure, sums in tally.items():
            found[measure] = found[measure].plus(sums)
    return found


class Cell(NamedTuple):
    """Where a request counts."""

    name: str
    version: int
    # See `Release.split`. It is 0 for a request that no split has drawn.
    split: int
    group: int
    # Since 1970, of the request's arrival.
    minute: int
