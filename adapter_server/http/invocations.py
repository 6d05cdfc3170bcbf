"""Makes `model` count on SageMaker's `/invocations` route.

In vLLM 0.32 to 0.35 that route overwrites the body's `model` with a header, even an absent one,
so the base model would answer in an adapter's place.
"""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Scope

from adapter_server.http.bodies import BodyMiddleware, model_in
from adapter_server.http.headers import ADAPTER_HEADER


class InvocationsModel(BodyMiddleware):
    """Copies the body's `model` to the header, unless the client sent one."""

    def __init__(self, app: ASGIApp, base_names: Collection[str]) -> None:
        super().__init__(app)
        self._base_names = base_names

    async def prepare(self, scope: Scope, body: bytes) -> tuple[Scope, bytes]:
        model = model_in(body) if scope["path"].endswith("/invocations") else ""
        if model and model not in self._base_names and ADAPTER_HEADER not in Headers(scope=scope):
            header = (ADAPTER_HEADER.encode(), model.encode("ascii", "replace"))
            scope = {**scope, "headers": [*scope["headers"], header]}
        return scope, body
