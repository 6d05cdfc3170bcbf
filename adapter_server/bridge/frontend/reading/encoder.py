"""Turns one text or pair into token ids, and truncates them. Its methods block."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from adapter_commons.errors import RequestError
from adapter_server.bridge.frontend.reading import cutting
from adapter_server.bridge.frontend.text.bounds import most_characters


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    # The most tokens that the engine takes, and how many are kept. With 0, none are cut off.
    room: int
    kept: int
    is_left: bool
    adds_special_tokens: bool

    def of_text(self, text: str) -> list[int]:
        """Empty if the text is far too long."""
        most = most_characters(self.tokenizer, self.room + 1)
        if len(text) > most and not self.kept:
            return []
        text = text[-most:] if self.is_left else text[:most]
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=self.adds_special_tokens)
        if not 0 < self.kept < len(ids):
            return ids
        own = self.bare(text) if self.adds_special_tokens else ids
        return cutting.cut_within(ids, own, self.kept, is_left=self.is_left)

    def of_pair(self, first: str, second: str) -> list[int]:
        if len(first + second) > most_characters(self.tokenizer, self.room + 1) and not self.kept:
            return []
        texts = self.bare(first), self.bare(second)
        return cutting.joined(self._frame, *texts, self.kept, is_left=self.is_left)

    def bare(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def beginning(self, text: str, tokens: int) -> str:
        """That of `text` which has so many tokens. With 0, it is the whole."""
        if not tokens:
            return text
        self._check_has_backend()
        text = text[: most_characters(self.tokenizer, tokens + 1)]
        options = {"add_special_tokens": False, "truncation": False}
        spans = self.tokenizer(text, return_offsets_mapping=True, **options)["offset_mapping"]
        return text[: min(spans[tokens - 1][1], spans[tokens][0])] if spans[tokens:] else text

    @cached_property
    def _frame(self) -> list[int]:
        self._check_has_backend()
        backend = self.tokenizer.backend_tokenizer
        return cutting.pair_frame(backend, adds_special_tokens=self.adds_special_tokens)

    def _check_has_backend(self) -> None:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise RequestError(
                "this server's tokenizer cannot read pairs of texts; restart with "
                "--tokenizer-mode hf"
            )
