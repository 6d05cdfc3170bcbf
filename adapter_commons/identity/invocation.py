"""Finds where an activated LoRA starts in a prompt."""

from collections.abc import Sequence


def start_in(prompt: Sequence[int], invocation: Sequence[int]) -> int | None:
    """As in PEFT, the position of the first token of the invocation's last occurrence."""
    # As text and backwards, since only Python's forward search is linear for every input.
    distance = _backwards(prompt).find(_backwards(invocation))
    return None if distance < 0 else len(prompt) - distance // 2 - len(invocation)


def _backwards(tokens: Sequence[int]) -> str:
    """Each id takes two characters from ranges of their own, so no match starts within an id."""
    # A client imports this module too, and has no numpy.
    import numpy as np

    ids = np.asarray(tokens, np.int64)[::-1]
    halves = np.stack([0x10000 + (ids >> 16 & 0xFFFF), 0x20000 + (ids & 0xFFFF)], axis=1)
    return halves.astype("<u4").tobytes().decode("utf-32-le")
