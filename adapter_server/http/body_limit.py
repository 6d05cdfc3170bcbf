"""Refuses a request body that is over its route's limit, or too slow, before it is in memory."""

import asyncio
import time
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_commons.errors import RefusalError, TooLargeError, TooSlowError
from adapter_commons.sources.peft_layout import MAX_COMPANION_BYTES
from adapter_server.http.errors import error_response
from adapter_server.http.routes import Body, Rule, rule_of

MAX_SETTINGS_BYTES = 2**18
# The server waits this long for a body, and a second more for each so many bytes that have come.
BODY_SECONDS, _BYTES_PER_SECOND = 30, 2**16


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
        limit, remedy = self._limit(rule_of(scope), headers)
        patience: float = BODY_SECONDS
        received, is_whole, is_refused = 0, False, False

        def too_large() -> TooLargeError:
            return TooLargeError(f"the body is over the limit of {limit} bytes; {remedy}")

        async def next_part() -> Message:
            nonlocal received, is_whole, patience
            asked_at = time.monotonic()
            try:
                async with asyncio.timeout(patience):
                    message = await receive()
            except TimeoutError:
                raise TooSlowError(
                    f"the body came too slowly; send it within {BODY_SECONDS} s, plus a second for "
                    f"each {_BYTES_PER_SECOND // 1024} KiB"
                ) from None
            size, is_whole = len(message.get("body", b"")), not message.get("more_body")
            patience += size / _BYTES_PER_SECOND - (time.monotonic() - asked_at)
            # A burst earns no right to fall silent for longer.
            patience = min(patience, BODY_SECONDS)
            if (received := received + size) > limit:
                raise too_large()
            return message

        # A chunked body states no length. Once it is refused, the route sees its client leave.
        async def bounded_receive() -> Message:
            nonlocal is_refused
            if not is_refused:
                try:
                    return await (receive() if is_whole else next_part())
                except RefusalError as error:
                    is_refused = True
                    await error_response(error)(scope, receive, send)
            return {"type": "http.disconnect"}

        async def send_unless_refused(message: Message) -> None:
            nonlocal is_whole
            # A route that answers unread only listens for its client's leaving from now on.
            is_whole = True
            if not is_refused:
                await send(message)

        if int(headers.get("content-length", 0)) > limit:
            return await error_response(too_large())(scope, receive, send)
        return await self._app(scope, bounded_receive, send_unless_refused)

    def _limit(self, rule: Rule | None, headers: Headers) -> tuple[int, str]:
        if rule and is_upload(rule, headers):
            limit = self._limits.max_adapter_bytes + MAX_COMPANION_BYTES
            return limit, "send less, or raise --max-adapter-mib"
        if rule and rule.body not in (Body.PROMPTS, Body.STATE):
            return MAX_SETTINGS_BYTES, "this route takes only a few settings"
        return self._limits.max_request_bytes, "send less, or raise --max-request-mib"


def is_upload(rule: Rule, headers: Headers) -> bool:
    is_form = headers.get("content-type", "").startswith("multipart/form-data")
    return is_form and rule.body is Body.UPLOAD
