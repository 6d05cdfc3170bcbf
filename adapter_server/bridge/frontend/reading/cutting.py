"""Shortens lists of token ids, as Transformers and sentence-transformers do."""

from collections.abc import Sequence
from typing import Any

# Stand-ins for the tokens of a pair's two texts.
_FIRST, _SECOND = 2**31, 2**31 + 1


def cut(ids: list[int], kept: int, *, is_left: bool) -> list[int]:
    return ids[max(len(ids) - kept, 0) :] if is_left else ids[:kept]


def cut_within(ids: list[int], text: list[int], kept: int, *, is_left: bool) -> list[int]:
    """The tokens that the tokenizer has put around those of the `text` stay."""
    starts = range(len(ids) - len(text) + 1)
    start = next((at for at in starts if ids[at : at + len(text)] == text), 0)
    surplus = min(len(ids) - kept, len(text))
    first = start if is_left else start + len(text) - surplus
    return ids[:first] + ids[first + surplus :]


def pair_frame(backend: Any, *, adds_special_tokens: bool) -> list[int]:
    """What a `tokenizers.Tokenizer` makes of a pair, for `joined`."""
    texts = [backend.encode("", add_special_tokens=False) for _ in range(2)]
    for text, stand_in in zip(texts, (_FIRST, _SECOND), strict=True):
        text.pad(1, pad_id=stand_in)
    return list(backend.post_process(*texts, add_special_tokens=adds_special_tokens).ids)


def joined(
    frame: list[int], first: list[int], second: list[int], kept: int, *, is_left: bool
) -> list[int]:
    """The longer text loses tokens first. With a `kept` of 0, none are lost."""
    texts, room = {_FIRST: first, _SECOND: second}, max(kept - (len(frame) - 2), 0)
    if kept and len(first) + len(second) > room:
        short, long = sorted(texts, key=lambda key: len(texts[key]))
        texts[short] = cut(texts[short], room // 2, is_left=is_left)
        texts[long] = cut(texts[long], room - len(texts[short]), is_left=is_left)
    return [token for each in frame for token in texts.get(each, (each,))]


def common_ending(one: Sequence[int], other: Sequence[int]) -> list[int]:
    """Empty if one of them is all ending, since then no text is left between."""
    pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
    count = next((at for at, (a, b) in pairs if a != b), 0)
    return list(one[len(one) - count :])


def with_ending(ids: list[int], ending: list[int]) -> list[int]:
    """`ending` takes the place of the last tokens."""
    return ids[: max(len(ids) - len(ending), 0)] + cut(ending, len(ids), is_left=True)


def without_padding(ids: list[int], pad: int | None) -> list[int]:
    """Transformers scores the last token that is no padding, or else the first."""
    last = next((at for at in reversed(range(len(ids))) if ids[at] != pad), 0)
    return ids[: last + 1]
