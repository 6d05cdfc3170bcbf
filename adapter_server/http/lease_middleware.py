"""What happens to each body between vLLM's middleware and its route."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import msgspec
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from adapter_commons.errors import RefusalError, RequestError
from adapter_commons.identity.adapter import InlinePrompt
from adapter_server.http.access import AccessControl
from adapter_server.http.bodies import lenient_fields, model_in, replay, strict_fields, user_in
from adapter_server.http.body_limit import is_upload
from adapter_server.http.body_shape import check_settings_shape, check_shape, check_state_shape
from adapter_server.http.context import Context, current_context
from adapter_server.http.errors import error_response
from adapter_server.http.headers import ADAPTER_HEADER
from adapter_server.http.long_lists import check_long_lists
from adapter_server.http.routes import Adapters, Body
from adapter_server.serving.lease import Lease
from adapter_server.serving.leasing import Leasing
from prompt_adapter.soft.inline import SOFT_PROMPT, decode_soft_prompt

# A body up to this size takes less time than a thread would.
_SMALL_BYTES = 2**16
_TOO_DEEP = "JSON within a string, such as a schema or a tool's arguments, is too deep; flatten it"


@dataclass(frozen=True)
class LeaseMiddleware:
    """Checks the body, reads `model` and `soft_prompt` from it, and takes the lease."""

    app: ASGIApp
    leasing: Leasing
    access: AccessControl
    # Loads the tokenizer of a lease, which routes read before they look `model` up.
    prepare: Callable[[Lease], Awaitable[object]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        context = current_context.get()
        try:
            body = await self._admit(scope, receive, context)
        except RefusalError as error:
            return await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None
        try:
            return await self.app(scope, receive if body is None else replay(body, receive), send)
        except RecursionError:
            return await error_response(RequestError(_TOO_DEEP))(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, context: Context) -> bytes | None:
        """The body for the route. None for an upload, which its route spools to disk."""
        request, rule = Request(scope, receive), context.rule
        if is_upload(rule, request.headers):
            if context.allowance:
                await context.allowance.hold_upload(context.stack)
            return None
        body = await _read_body(request, context)
        if context.allowance:
            context.allowance.charge_for_parsing(body)
        if context.caller.key:
            self.access.check_again(scope)
        if rule.body is Body.PROMPTS:
            return await self._take_lease(scope, body, context)
        if rule.body is Body.STATE:
            await asyncio.to_thread(check_state_shape, body)
        else:
            check_settings_shape(body)
        return body

    async def _take_lease(self, scope: Scope, body: bytes, context: Context) -> bytes:
        path, adapters = get_route_path(scope), context.rule.adapters
        read = partial(self._read, path, adapters, body)
        is_small = len(body) <= _SMALL_BYTES
        body, (model, user), soft_prompt = read() if is_small else await asyncio.to_thread(read)
        # This route overwrites the body's `model` with a header, even an absent one.
        if path == "/invocations" and ADAPTER_HEADER in (headers := Headers(scope=scope)):
            model = headers[ADAPTER_HEADER]
        elif path == "/invocations" and not self.leasing.is_base(model):
            header = (ADAPTER_HEADER.encode(), model.encode("ascii", "replace"))
            scope["headers"] = [*scope["headers"], header]
        if adapters is not Adapters.NONE:
            await context.take_lease(model, soft_prompt, self.prepare, user)
        return body

    def _read(
        self, path: str, adapters: Adapters, body: bytes
    ) -> tuple[bytes, tuple[str, str], InlinePrompt | None]:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding, "replace").encode()
        fields, rows = strict_fields(body), None
        # vLLM's routes would parse a soft prompt, and then ignore it.
        if fields and SOFT_PROMPT in fields:
            rows, body = bytes(fields.pop(SOFT_PROMPT)), msgspec.json.encode(fields)
        check_shape(body, self.leasing.limits.max_request_bytes)
        if fields is None:
            fields = lenient_fields(body)
            if SOFT_PROMPT in fields or f'"{SOFT_PROMPT}"'.encode() in body:
                raise RequestError("the body is not valid JSON; send UTF-8, and no NaN")
        check_long_lists(path, fields, self.leasing.limits.max_request_sequences)
        return body, (model_in(fields), user_in(fields)), self._soft_prompt(adapters, rows)

    def _soft_prompt(self, adapters: Adapters, rows: bytes | None) -> InlinePrompt | None:
        if rows is None or rows == b"null" or adapters is Adapters.COUNTED:
            return None
        if adapters is not Adapters.APPLIED:
            raise RequestError(f"this route cannot apply a {SOFT_PROMPT}; leave it out")
        decoded = decode_soft_prompt(
            rows, self.leasing.base, self.leasing.limits.soft_prompt_tokens
        )
        return self.leasing.inline_prompt(decoded)


async def _read_body(request: Request, context: Context) -> bytes:
    """A tenant's prompts wait until its allowance has room for them."""
    allowance, length = context.allowance, request.headers.get("content-length")
    if not allowance or context.rule.body not in (Body.PROMPTS, Body.STATE):
        return await request.body()
    if length is not None:
        await allowance.hold_body(int(length), context.stack)
        return await request.body()
    with ExitStack() as reading:
        await allowance.hold_unsized_body(reading)
        body = await request.body()
        await allowance.hold_body(len(body), context.stack)
    return body
