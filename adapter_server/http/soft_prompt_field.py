"""Takes `soft_prompt` out of a request's body. vLLM's routes would parse it, then ignore it."""

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from adapter_commons.errors import RequestError
from adapter_server.http.bodies import read_body, replay
from adapter_server.http.errors import error_response
from prompt_adapter.inline import SOFT_PROMPT

# Where the field's JSON goes in the ASGI scope.
SCOPE_KEY = "adapter_server.soft_prompt"
# Those that look `model` up through a lease.
_ROUTES = (
    *("/completions", "/completions/batch", "/responses", "/messages", "/invocations"),
    *("/generate", "/generative_scoring", "/tokenize", "/count_tokens", "/activations"),
)
_SPLIT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class SoftPromptField:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        body = await read_body(scope, receive)
        if body is None:
            return None
        try:
            fields = _SPLIT.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            # The route's parser is more lenient, and must not get to see the field.
            if f'"{SOFT_PROMPT}"'.encode() in body.replace(b"\0", b""):
                refusal = f"the body is not valid JSON ({error}); send UTF-8, and no NaN"
                return await error_response(RequestError(refusal))(scope, receive, send)
            fields = {}
        if SOFT_PROMPT in fields:
            field, body = bytes(fields.pop(SOFT_PROMPT)), msgspec.json.encode(fields)
            scope = scope if field == b"null" else {**scope, SCOPE_KEY: field}
        if SCOPE_KEY in scope and not scope["path"].endswith(_ROUTES):
            refusal = f"this route cannot apply a {SOFT_PROMPT}; leave it out"
            return await error_response(RequestError(refusal))(scope, receive, send)
        return await self._app(scope, replay(body, receive), send)
