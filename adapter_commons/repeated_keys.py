"""Finds a key that a JSON text gives twice. A parser would silently keep its last value."""

import json
from collections import Counter
from contextlib import suppress


def repeated_key(text: str | bytes) -> str | None:
    """None also for a text that is no JSON, which its own reader then refuses."""
    repeated: list[str] = []

    def note(pairs: list[tuple[str, object]]) -> None:
        repeated.extend(key for key, count in Counter(k for k, _ in pairs).items() if count > 1)

    with suppress(ValueError, RecursionError):
        json.loads(text, object_pairs_hook=note)
    return next(iter(repeated), None)
