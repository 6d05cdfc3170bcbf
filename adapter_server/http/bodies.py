"""Lets a middleware read a request's body, and hand it on."""

import json

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope


class _Named(msgspec.Struct):
    model: str | None = None
    user: object = None
    metadata: object = None


async def read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client left."""
    try:
        return await Request(scope, receive).body()
    except ClientDisconnect:
        return None


def replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def model_in(body: bytes) -> str:
    return names_in(body)[0]


def names_in(body: bytes) -> tuple[str, str]:
    """The model and the end user. Empty if the body is malformed, which its route will report."""
    named = _named(body)
    # Anthropic's API has the user there.
    user = named.user or (isinstance(named.metadata, dict) and named.metadata.get("user_id"))
    return named.model or "", user if isinstance(user, str) else ""


def _named(body: bytes) -> _Named:
    try:
        return msgspec.json.decode(body, type=_Named)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass  # The routes' parser is slower, but takes more.
    try:
        fields = json.loads(body)
        return _Named(str(fields.get("model") or ""), fields.get("user"), fields.get("metadata"))
    except (ValueError, AttributeError, RecursionError):
        return _Named()
