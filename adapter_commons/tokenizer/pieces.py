"""Tokenizes a long text piece by piece, since `tokenizers` takes up to 400 bytes for each token.

Pieces overlap. Two are joined only where both have made the same tokens of the same characters,
well away from either one's edge, so the cut leaves no trace.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from adapter_commons.errors import RequestError
from adapter_commons.tokenizer.costs import EXPANDING, steps_of

Span = tuple[int, int]
_WHOLE_BYTES, _PIECE_LENGTH = 2**17, 2**15
# For a tokenizer whose normalizer can make many characters of one.
_EXPANDING_LENGTH = 2**12
# The stretch that two pieces must agree on, and its distance from their edges, in characters.
_SEAM = 512
# A mark that a tokenizer puts in front of each text shifts how it groups a run of equal characters.
_SHIFTS = 64


class NoSeamError(RequestError):
    """The tokens of a text depend on characters that lie further away than the pieces overlap."""


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    # Where each lies in the whole text. Empty unless they were asked for.
    spans: list[Span]


@dataclass(frozen=True)
class _Piece:
    start: int
    stop: int
    encoding: Any

    def count_until(self, position: int) -> int:
        """How many of its tokens end there or sooner."""
        return bisect_right(range(len(self.encoding)), position, key=self.end_of)

    def end_of(self, token: int) -> int:
        return int(self.start + self.encoding.token_to_chars(token)[1])

    def seam(self, position: int) -> list[tuple[int, int]]:
        first, last = self.count_until(position), self.count_until(position + _SEAM)
        ids = self.encoding.ids
        return [(ids[token], self.end_of(token)) for token in range(first, last)]

    def tokens(self, first: int, last: int | None, with_spans: bool) -> Tokens:
        spans = self.encoding.offsets[first:last] if with_spans else ()
        return Tokens(
            self.encoding.ids[first:last], [(self.start + a, self.start + b) for a, b in spans]
        )


class Pieces:
    """It never changes `backend`, a `tokenizers.Tokenizer` that neither truncates nor pads."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        expands = any(step["type"] in EXPANDING for step in steps_of(backend.normalizer))
        self._length = _EXPANDING_LENGTH if expands else _PIECE_LENGTH
        self._whole_bytes = 0 if expands else _WHOLE_BYTES

    def of(self, text: str, *, with_spans: bool = False) -> Iterator[Tokens]:
        """Without the special tokens around a text. Each piece is made when it is asked for."""
        is_whole = len(text) <= self._length or (
            len(text) <= self._whole_bytes and len(text.encode()) <= self._whole_bytes
        )
        piece, first = self._piece(text, 0, len(text) if is_whole else self._length), 0
        while piece.stop < len(text):
            position = piece.stop - 2 * _SEAM
            later = self._next(text, piece, position)
            yield piece.tokens(first, piece.count_until(position), with_spans)
            piece, first = later, later.count_until(position)
        yield piece.tokens(first, None, with_spans)

    def whole(self, text: str) -> Tokens:
        return self._piece(text, 0, len(text)).tokens(0, None, with_spans=True)

    def is_affordable(self, text: str) -> bool:
        """As a whole, for one that has no seam. Its size counts after normalizing."""
        normalize = self._backend.normalizer.normalize_str if self._backend.normalizer else str
        starts = range(0, len(text), _EXPANDING_LENGTH)
        sizes = (len(normalize(text[at : at + _EXPANDING_LENGTH]).encode()) for at in starts)
        most = 2 * _WHOLE_BYTES
        return len(text) <= most and all(size <= most for size in accumulate(sizes))

    def _next(self, text: str, piece: _Piece, position: int) -> _Piece:
        seam, before = piece.seam(position), piece.count_until(position - _SEAM)
        start = max(piece.end_of(before - 1) if before else 0, position - 2 * _SEAM)
        for shifted in range(start, start + _SHIFTS) if seam else ():
            if shifted == start or self._piece(text, shifted, piece.stop).seam(position) == seam:
                later = self._piece(text, shifted, shifted + self._length)
                if later.seam(position) == seam:
                    return later
                if shifted > start:
                    break
        raise NoSeamError(
            f"the text is too long to be tokenized at once, and a run without a break near "
            f"character {position} keeps it from being divided; break that up, or send token ids"
        )

    def _piece(self, text: str, start: int, stop: int) -> _Piece:
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = self._backend.encode_batch([text[start:stop]], add_special_tokens=False)
        return _Piece(start, stop, encoding)
