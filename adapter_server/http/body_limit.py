"""Refuses a request body that is over the limit, before it is in memory."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_commons.errors import TooLargeError
from adapter_commons.sources.peft_layout import MAX_COMPANION_BYTES
from adapter_server.http.errors import error_response


@dataclass(frozen=True)
class BodySizes:
    max_request_bytes: int
    max_adapter_bytes: int


class BodyLimit:
    def __init__(self, app: ASGIApp, limits: BodySizes) -> None:
        self._app = app
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        limit, flag = self._limits.max_request_bytes, "--max-request-mib"
        # That route checks the key first, and spools uploads to disk.
        if scope["method"] == "PUT" and "/v1/adapters/" in scope["path"] and is_upload(headers):
            limit, flag = self._limits.max_adapter_bytes + MAX_COMPANION_BYTES, "--max-adapter-mib"
        received = 0

        async def refuse() -> None:
            message = f"the body is over the limit of {limit} bytes; send less, or raise {flag}"
            await error_response(TooLargeError(message))(scope, receive, send)

        # A chunked body states no length. Past the limit, the route sees its client leave.
        async def counting_receive() -> Message:
            nonlocal received
            if received <= limit:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= limit:
                    return message
                await refuse()
            return {"type": "http.disconnect"}

        async def send_unless_refused(message: Message) -> None:
            if received <= limit:
                await send(message)

        if int(headers.get("content-length", 0)) > limit:
            return await refuse()
        return await self._app(scope, counting_receive, send_unless_refused)


def is_upload(headers: Headers) -> bool:
    return headers.get("content-type", "").startswith("multipart/form-data")
