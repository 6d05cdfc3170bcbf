"""What happens to each POST between vLLM's key check and its route."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from adapter_commons.errors import RefusalError, RequestError
from adapter_commons.identity.adapter import InlinePrompt
from adapter_server.http.bodies import names_in, read_body, replay
from adapter_server.http.body_shape import check_shape, top_fields
from adapter_server.http.context import current_context
from adapter_server.http.errors import error_response
from adapter_server.http.headers import ADAPTER_HEADER
from adapter_server.http.long_lists import check_long_lists
from adapter_server.http.roles import Role
from adapter_server.lifecycle.lease import Lease
from adapter_server.lifecycle.manager import AdapterManager
from prompt_adapter.soft.inline import SOFT_PROMPT, decode_soft_prompt

# A body up to this size takes less time than a thread would.
_SMALL_BYTES = 2**16
_TOO_DEEP = "JSON within a string, such as a schema or a tool's arguments, is too deep; flatten it"


@dataclass(frozen=True)
class Door:
    """Checks the body, reads `model` and `soft_prompt` from it, and takes the lease."""

    app: ASGIApp
    manager: AdapterManager
    # By path. A plugin's route may look `model` up too.
    roles: Mapping[str, Role]
    # Loads the tokenizer of a lease, which routes read before they look `model` up.
    prepare: Callable[[Lease], Awaitable[object]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        if (body := await read_body(scope, receive)) is None:
            return None
        path = scope["path"]
        if path not in self.roles:
            path = path.removeprefix(scope.get("root_path") or "")
        role = self.roles.get(path, Role.TAKES_MODEL)
        try:
            if len(body) > _SMALL_BYTES:
                body, (model, user), soft_prompt = await asyncio.to_thread(
                    self._read, path, role, body
                )
            else:
                body, (model, user), soft_prompt = self._read(path, role, body)
        except RefusalError as error:
            return await error_response(error)(scope, receive, send)
        # This route overwrites the body's `model` with a header, even an absent one.
        if path == "/invocations" and ADAPTER_HEADER in (headers := Headers(scope=scope)):
            model = headers[ADAPTER_HEADER]
        elif path == "/invocations" and not self.manager.leasing.is_base(model):
            header = (ADAPTER_HEADER.encode(), model.encode("ascii", "replace"))
            scope["headers"] = [*scope["headers"], header]
        if role is not Role.BASE_ONLY:
            await current_context.get().take_lease(model, soft_prompt, self.prepare, user)
        try:
            return await self.app(scope, replay(body, receive), send)
        except RecursionError:
            return await error_response(RequestError(_TOO_DEEP))(scope, receive, send)

    def _read(
        self, path: str, role: Role, body: bytes
    ) -> tuple[bytes, tuple[str, str], InlinePrompt | None]:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding, "replace").encode()
        fields, rows = top_fields(body), None
        # vLLM's routes would parse a soft prompt, and then ignore it.
        if fields and SOFT_PROMPT in fields:
            rows, body = bytes(fields.pop(SOFT_PROMPT)), msgspec.json.encode(fields)
        check_shape(body, self.manager.limits.max_request_bytes)
        if fields is None and f'"{SOFT_PROMPT}"'.encode() in body:
            raise RequestError("the body is not valid JSON; send UTF-8, and no NaN")
        check_long_lists(path, body, fields, self.manager.limits.max_request_sequences)
        return body, names_in(body), self._soft_prompt(role, rows)

    def _soft_prompt(self, role: Role, rows: bytes | None) -> InlinePrompt | None:
        if rows is None or rows == b"null" or role is Role.COUNTS:
            return None
        if role is not Role.GENERATES:
            raise RequestError(f"this route cannot apply a {SOFT_PROMPT}; leave it out")
        decoded = decode_soft_prompt(
            rows, self.manager.base, self.manager.limits.soft_prompt_tokens
        )
        return self.manager.leasing.inline_prompt(decoded)
