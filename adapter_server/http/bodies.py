"""Lets a middleware read a request's body, and hand it on."""

import json
from abc import ABC, abstractmethod

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_commons.errors import RefusalError
from adapter_server.http.errors import error_response


class _Named(msgspec.Struct):
    model: str | None = None


class BodyMiddleware(ABC):
    """Sees each POST with its whole body, and may change or refuse it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    @abstractmethod
    async def prepare(self, scope: Scope, body: bytes) -> tuple[Scope, bytes]: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        if (body := await read_body(scope, receive)) is None:
            return None
        try:
            scope, body = await self.prepare(scope, body)
        except RefusalError as error:
            return await error_response(error)(scope, receive, send)
        return await self._app(scope, replay(body, receive), send)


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
