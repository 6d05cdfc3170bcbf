"""Passes a route's reply to its client, and can end it in the route's place."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from adapter_commons.errors import RefusalError, RequestError
from adapter_server.http.errors import error_event, error_response

# A client that takes none of its reply for this long is dropped.
READ_SECONDS = 60
# The HTTP server would buffer a whole body for as long as its client likes, unseen by any bound.
_PIECE_BYTES = 2**18


class Reply:
    """A route that is stopped sees its client leave, which is how vLLM's routes are cancelled."""

    def __init__(
        self, receive: Receive, send: Send, before_send: Callable[[Message], None]
    ) -> None:
        self._receive, self._send, self._before_send = receive, send, before_send
        self._waits: set[asyncio.Timeout] = set()
        self._refusal: RefusalError | None = None
        self._start: Message | None = None
        self._has_ended = False
        self._is_stream = self._is_sending = False

    @property
    def is_unread(self) -> bool:
        """Whether it is a stream that waits for its client to read."""
        return self._is_stream and self._is_sending

    @property
    def is_built(self) -> bool:
        """Whether it is no stream, and only has to be sent."""
        return bool(self._start) and not self._is_stream

    def stop(self, refusal: RefusalError) -> None:
        """`finish` tells the client why."""
        self._refusal = self._refusal or refusal
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def receive(self) -> Message:
        if not self._refusal:
            async with self._unless_stopped(None):
                return await self._receive()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        body = message.get("body", b"")
        for at in range(0, len(body), _PIECE_BYTES) if len(body) > _PIECE_BYTES else ():
            await self.send({**message, "body": body[at : at + _PIECE_BYTES], "more_body": True})
        if not self._refusal:
            await self._pass_on({**message, "body": b""} if len(body) > _PIECE_BYTES else message)

    async def finish(self, scope: Scope) -> None:
        """Sends the refusal, if any. A reply that has begun and is no stream just breaks off."""
        if not self._refusal or self._has_ended:
            return
        if not self._start:
            await error_response(self._refusal)(scope, self._receive, self._pass_on)
        elif self._is_stream:
            event = f"event: error\ndata: {json.dumps(error_event(self._refusal))}\n\n"
            await self._pass_on({"type": "http.response.body", "body": event.encode()})

    async def _pass_on(self, message: Message) -> None:
        self._before_send(message)
        self._is_sending = True
        try:
            async with self._unless_stopped(READ_SECONDS):
                await self._send(message)
                if message["type"] == "http.response.start":
                    self._start, kind = message, Headers(scope=message).get("content-type", "")
                    self._is_stream = "event-stream" in kind
                else:
                    self._has_ended = not message.get("more_body")
                return
            self.stop(RequestError(f"the reply was not read for {READ_SECONDS} s; send it again"))
        finally:
            self._is_sending = False

    @asynccontextmanager
    async def _unless_stopped(self, seconds: float | None) -> AsyncIterator[None]:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.remove(wait)
