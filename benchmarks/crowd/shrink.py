"""Makes a failing crowd as small as it can while it still fails."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from benchmarks.crowd.requests import Request

_MAX_TRIES = 150


def shrink(crowd: Sequence[Request], fails: Callable[[Sequence[Request]], bool]) -> list[Request]:
    """Drops requests, in ever smaller runs, and then the fields of those that are left."""
    best, tries = list(crowd), 0

    def adopt(smaller: list[Request]) -> bool:
        nonlocal best, tries
        tries += 1
        if is_better := bool(smaller) and tries <= _MAX_TRIES and fails(smaller):
            best = smaller
        return is_better

    size = len(best)
    while size > 1:
        size, first = (size + 1) // 2, 0
        while first < len(best):
            first += 0 if adopt(best[:first] + best[first + size :]) else size
    for at in range(len(best)):
        for name in list(best[at].body):
            body = {key: value for key, value in best[at].body.items() if key != name}
            adopt([*best[:at], replace(best[at], body=body), *best[at + 1 :]])
    return best
