"""Makes `model` count on SageMaker's `/invocations` route.

In vLLM 0.32 to 0.35 that route overwrites the body's `model` with a header, even an absent one,
so the base model would answer in an adapter's place.
"""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from adapter_server.http.bodies import ADAPTER_HEADER, model_in, read_body, replay


class InvocationsModel:
    """Copies the body's `model` to the header, unless the client sent one."""

    def __init__(self, app: ASGIApp, base_names: Collection[str]) -> None:
        self._app = app
        self._base_names = base_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].endswith("/invocations"):
            return await self._app(scope, receive, send)
        body = await read_body(scope, receive)
        if body is None:
            return None
        model = model_in(body)
        if model and model not in self._base_names and ADAPTER_HEADER not in Headers(scope=scope):
            header = (ADAPTER_HEADER.encode(), model.encode("ascii", "replace"))
            scope = {**scope, "headers": [*scope["headers"], header]}
        return await self._app(scope, replay(body, receive), send)
