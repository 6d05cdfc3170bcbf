"""How much text an HTTP request may have tokenized. A caller from Python has no such bounds."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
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
_RENDER_SECONDS, _CALLS_PER_LOOK = 2, 1024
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


@contextmanager
def render_time_limit() -> Iterator[None]:
    """Stops this thread's Python code. A trusted template may compare each message with all."""
    end, calls, earlier = time.thread_time() + _RENDER_SECONDS, count(), sys.gettrace()

    def on_call(*_: object) -> None:
        if next(calls) % _CALLS_PER_LOOK == 0 and time.thread_time() > end:
            raise TextError(
                f"the chat template takes more than {_RENDER_SECONDS} s of CPU time; send fewer "
                "messages or tools"
            )

    sys.settrace(on_call if current_context.get(None) else earlier)
    try:
        yield
    finally:
        sys.settrace(earlier)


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

    def check_tokens(self, tokens: int) -> None:
        """Of one text."""
        is_bounded = current_context.get(None) is not None and not _is_truncating.get()
        if is_bounded and tokens > self._text_tokens:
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
