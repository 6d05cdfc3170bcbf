"""Lets a middleware read a request's body, and hand it on."""

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope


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
