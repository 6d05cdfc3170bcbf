"""Looks in the catalog before a request for an unknown name goes on: a replica may have added it.

vLLM's routes resolve `model` in code that cannot wait, so this happens in front of them.
"""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from adapter_server.http.bodies import ADAPTER_HEADER, model_in, read_body, replay
from adapter_server.lifecycle.manager import AdapterManager


class CatchUp:
    def __init__(self, app: ASGIApp, manager: AdapterManager) -> None:
        self._app = app
        self._manager = manager

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        body = await read_body(scope, receive)
        if body is None:
            return None
        await self._manager.catch_up(model_in(body), Headers(scope=scope).get(ADAPTER_HEADER))
        return await self._app(scope, replay(body, receive), send)
