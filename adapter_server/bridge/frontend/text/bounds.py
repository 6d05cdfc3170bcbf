"""How much text an HTTP request may have tokenized. A caller from Python has no such bounds."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from vllm.exceptions import VLLMValidationError

from adapter_commons.errors import RequestError
from adapter_server.http.context import Context, current_context

# One text may always have so many tokens, so that a client can learn by how much it is too long.
_TEXT_TOKENS = 2**16
# A request's texts may have as many tokens as its body may have values.
_BYTES_PER_TOKEN = 16
# Normalizing can shorten a text, so the longest token alone is no safe measure of a small one.
_LEAST_TOKEN_LENGTH = 64
# No prose has more on average.
_USUAL_TOKEN_LENGTH = 8
_is_truncating = ContextVar("is_truncating", default=False)


class TextError(VLLMValidationError, RequestError):
    """vLLM's routes answer it with 400, and so do ours."""


def most_characters(tokenizer: Any, tokens: int) -> int:
    """A longer text has more than so many tokens."""
    return tokens * max(int(tokenizer.max_chars_per_token), _LEAST_TOKEN_LENGTH)


@contextmanager
def truncating(is_so: bool) -> Iterator[None]:
    """Says that the caller cuts each text's tokens itself, so only the request's bound holds."""
    token = _is_truncating.set(is_so)
    try:
        yield
    finally:
        _is_truncating.reset(token)


class TextBounds:
    def __init__(self, context_length: int, max_request_bytes: int) -> None:
        self._context_length = context_length
        self._text_tokens = max(_TEXT_TOKENS, 2 * context_length)
        self._request_tokens = max(max_request_bytes // _BYTES_PER_TOKEN, 2 * self._text_tokens)
        self._spent: WeakKeyDictionary[Context, int] = WeakKeyDictionary()

    def spend(self, tokens: int) -> None:
        """Counts tokens that were made for this request, also those that truncation drops.

        With 0 it only refuses a request that is past its bound, so that no more work is done.
        """
        if context := current_context.get(None):
            self._spent[context] = spent = self._spent.get(context, 0) + tokens
            if spent > self._request_tokens:
                raise TextError(
                    f"the request's texts have more than {self._request_tokens} tokens in all; "
                    "shorten them, split the request, or raise --max-request-mib"
                )

    def check_tokens(self, count: int) -> None:
        """Of one text."""
        if count > self._text_tokens and current_context.get(None) and not _is_truncating.get():
            raise TextError(
                f"the text has more than {self._text_tokens} tokens, and this model's maximum "
                f"context length is {self._context_length}; shorten it, or send it in parts"
            )

    def most_at_once(self, tokenizer: Any, *, is_in_pieces: bool) -> int | None:
        """The most characters of a text in this thread. None if only its tokens are bounded."""
        if not current_context.get(None):
            return None
        if asyncio._get_running_loop():
            return max(_TEXT_TOKENS, self._context_length * _USUAL_TOKEN_LENGTH)
        if is_in_pieces:
            return None
        usual = self._text_tokens * _USUAL_TOKEN_LENGTH
        return max(usual, most_characters(tokenizer, self._context_length))
