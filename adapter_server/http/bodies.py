"""Lets a middleware look into a request's body, and hand it on to the route."""

from contextlib import suppress
from itertools import product
from typing import Any

import msgspec
from starlette.types import Message, Receive

# The body's fields, each still as JSON. No Python objects are built for their values.
Fields = dict[str, msgspec.Raw]
_FIELDS = msgspec.json.Decoder(Fields)
# Python writes these words for numbers, and the routes' parser reads them, though JSON has none.
_NOT_FINITE = (b"NaN", b"Infinity")
# What may follow a number. No adapter's name has one of these.
_AFTER_A_NUMBER = (b",", b"]", b"}", b" ", b"\t", b"\r", b"\n")


def replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def strict_fields(body: bytes) -> Fields | None:
    """None unless the body is a JSON object."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _FIELDS.decode(body)
    return None


def lenient_fields(body: bytes) -> Fields:
    """NaN and Infinity are read as 0, even within a text, so the fields are only for checks.

    A malformed body has no fields, and its route will report it.
    """
    for word, end in product([word for word in _NOT_FINITE if word in body], _AFTER_A_NUMBER):
        body = body.replace(word + end, b"0" + end)
    return strict_fields(body) or {}


def model_in(fields: Fields) -> str:
    return _field(fields, "model", str) or ""


def user_in(fields: Fields) -> str:
    """Anthropic's API has the end user in the metadata."""
    user = _field(fields, "user", str) or _field(fields, "safety_identifier", str)
    return user or _field(_field(fields, "metadata", Fields) or {}, "user_id", str) or ""


def _field(fields: Fields, name: str, form: Any) -> Any:
    """None if it is absent or has another form."""
    with suppress(KeyError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(fields[name], type=form)
    return None
