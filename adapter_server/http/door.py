"""What happens to each POST between vLLM's key check and its route."""

import asyncio
import json
from dataclasses import dataclass

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from adapter_commons.adapter import InlinePrompt
from adapter_commons.errors import RefusalError, RequestError
from adapter_server.http.bodies import model_in, read_body, replay
from adapter_server.http.body_shape import check_shape, top_fields
from adapter_server.http.errors import error_response
from adapter_server.http.headers import ADAPTER_HEADER
from adapter_server.http.long_lists import check_long_lists
from adapter_server.http.request_scope import set_soft_prompt
from adapter_server.lifecycle.manager import AdapterManager
from prompt_adapter.inline import SOFT_PROMPT, decode_soft_prompt

# They look `model` up through a lease.
_TAKE_SOFT_PROMPTS = (
    *("/completions", "/completions/batch", "/responses", "/messages", "/invocations"),
    *("/generate", "/generative_scoring", "/activations"),
)
# A soft prompt does not change their answer, so it is not even read.
_COUNT_TOKENS = ("/tokenize", "/count_tokens")
# A body up to this size takes less time than a thread would.
_SMALL_BYTES = 2**16
_TOO_DEEP = "JSON within a string, such as a schema or a tool's arguments, is too deep; flatten it"


@dataclass(frozen=True)
class _Checked:
    body: bytes
    model: str
    soft_prompt: InlinePrompt | None


class Door:
    def __init__(self, app: ASGIApp, manager: AdapterManager) -> None:
        self._app, self._manager = app, manager

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        if (body := await read_body(scope, receive)) is None:
            return None
        path, headers = scope["path"], Headers(scope=scope)
        try:
            if len(body) > _SMALL_BYTES:
                checked = await asyncio.to_thread(self._check, path, body)
            else:
                checked = self._check(path, body)
        except RefusalError as error:
            return await error_response(error)(scope, receive, send)
        set_soft_prompt(checked.soft_prompt)
        # This route overwrites the body's `model` with a header, even an absent one.
        is_overwritten = path.endswith("/invocations") and ADAPTER_HEADER not in headers
        if is_overwritten and not self._manager.is_base(checked.model):
            header = (ADAPTER_HEADER.encode(), checked.model.encode("ascii", "replace"))
            scope["headers"] = [*scope["headers"], header]
        # Routes resolve `model` in code that cannot wait, and a replica may just have added it.
        await self._manager.catch_up(checked.model, headers.get(ADAPTER_HEADER))
        try:
            return await self._app(scope, replay(checked.body, receive), send)
        except RecursionError:
            return await error_response(RequestError(_TOO_DEEP))(scope, receive, send)

    def _check(self, path: str, body: bytes) -> _Checked:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding, "replace").encode()
        fields, rows = top_fields(body), None
        # vLLM's routes would parse a soft prompt, and then ignore it.
        if fields and SOFT_PROMPT in fields:
            rows, body = bytes(fields.pop(SOFT_PROMPT)), msgspec.json.encode(fields)
        check_shape(body, self._manager.limits.max_request_bytes)
        if fields is None and f'"{SOFT_PROMPT}"'.encode() in body:
            raise RequestError("the body is not valid JSON; send UTF-8, and no NaN")
        check_long_lists(path, body, self._manager.limits.max_request_sequences)
        return _Checked(body, model_in(body), self._soft_prompt(path, rows))

    def _soft_prompt(self, path: str, rows: bytes | None) -> InlinePrompt | None:
        if rows is None or rows == b"null" or path.endswith(_COUNT_TOKENS):
            return None
        if not path.endswith(_TAKE_SOFT_PROMPTS):
            raise RequestError(f"this route cannot apply a {SOFT_PROMPT}; leave it out")
        manager = self._manager
        return manager.inline_prompt(
            decode_soft_prompt(rows, manager.base, manager.limits.slot_tokens)
        )
