"""Lets a middleware read a request's body, and hand it on."""

import json

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope


class _Named(msgspec.Struct):
    model: str | None = None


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
    """Empty if the body names none, or is malformed, which its route will report."""
    try:
        return msgspec.json.decode(body, type=_Named).model or ""
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass  # The routes' parser is slower, but takes more.
    try:
        return str(json.loads(body).get("model") or "")
    except (ValueError, AttributeError, RecursionError):
        return ""
