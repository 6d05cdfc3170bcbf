"""Takes `soft_prompt` out of a request's body. vLLM's routes would parse it, then ignore it."""

import msgspec
from starlette.types import Scope

from adapter_commons.errors import RequestError
from adapter_server.http.bodies import BodyMiddleware
from prompt_adapter.inline import SOFT_PROMPT

# Where the field's JSON goes in the ASGI scope.
SCOPE_KEY = "adapter_server.soft_prompt"
# Those that look `model` up through a lease.
_ROUTES = (
    *("/completions", "/completions/batch", "/responses", "/messages", "/invocations"),
    *("/generate", "/generative_scoring", "/tokenize", "/count_tokens", "/activations"),
)
_SPLIT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class SoftPromptField(BodyMiddleware):
    async def prepare(self, scope: Scope, body: bytes) -> tuple[Scope, bytes]:
        try:
            fields = _SPLIT.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            # The route's parser is more lenient, and must not get to see the field.
            if f'"{SOFT_PROMPT}"'.encode() in body.replace(b"\0", b""):
                raise RequestError(
                    f"the body is not valid JSON ({error}); send UTF-8, and no NaN"
                ) from error
            fields = {}
        if SOFT_PROMPT in fields:
            field, body = bytes(fields.pop(SOFT_PROMPT)), msgspec.json.encode(fields)
            scope = scope if field == b"null" else {**scope, SCOPE_KEY: field}
        if SCOPE_KEY in scope and not scope["path"].endswith(_ROUTES):
            raise RequestError(f"this route cannot apply a {SOFT_PROMPT}; leave it out")
        return scope, body
