"""Makes `model` count on SageMaker's `/invocations` route.

In vLLM 0.32 to 0.35 that route overwrites the body's `model` with a header, even an absent one,
so the base model would answer in an adapter's place.
"""

import json
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"


class InvocationsModel:
    """Copies the body's `model` to the header, unless the client sent one."""

    def __init__(self, app: ASGIApp, base_names: Collection[str]) -> None:
        self._app = app
        self._base_names = base_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].endswith("/invocations"):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            body = await request.body()
        except ClientDisconnect:
            return None
        model = _model_in(body)
        if model and model not in self._base_names and _ADAPTER_HEADER not in request.headers:
            header = (_ADAPTER_HEADER.encode(), model.encode("ascii", "replace"))
            scope = {**scope, "headers": [*scope["headers"], header]}
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)


def _model_in(body: bytes) -> str:
    try:
        return str(json.loads(body).get("model") or "")
    except (ValueError, AttributeError, RecursionError):
        return ""  # The route reports a malformed body.
