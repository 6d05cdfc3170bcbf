"""Given as `--middleware`, it takes the count of usage out of a server, to see what that costs."""

from starlette.types import ASGIApp, Receive, Scope, Send

from adapter_server.bridge.frontend.generation import client
from adapter_server.bridge.frontend.generation.meter import Meter
from adapter_server.serving.records import Account


class Unmetered:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        client.meter_for = lambda _, tokens: Meter(Account(), tokens)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
