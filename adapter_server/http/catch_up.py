"""Looks in the catalog before a request for an unknown name goes on: a replica may have added it.

vLLM's routes resolve `model` in code that cannot wait, so this happens in front of them.
"""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Scope

from adapter_server.http.bodies import BodyMiddleware, model_in
from adapter_server.http.headers import ADAPTER_HEADER
from adapter_server.lifecycle.manager import AdapterManager


class CatchUp(BodyMiddleware):
    def __init__(self, app: ASGIApp, manager: AdapterManager) -> None:
        super().__init__(app)
        self._manager = manager

    async def prepare(self, scope: Scope, body: bytes) -> tuple[Scope, bytes]:
        await self._manager.catch_up(model_in(body), Headers(scope=scope).get(ADAPTER_HEADER))
        return scope, body
