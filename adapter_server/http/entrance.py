"""The middleware in front of vLLM's own. It checks the key, and opens the request's context."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_commons.errors import RefusalError
from adapter_server.http.context import Context, current_context
from adapter_server.http.errors import error_response
from adapter_server.http.guard import Guard, route_of
from adapter_server.http.headers import VERSIONS_HEADER
from adapter_server.http.permissions import METRICS
from adapter_server.http.picker import Scrapes
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.lifecycle.window import Window

_RETRY_AFTER_SECONDS = "1"
_WORTH_RETRYING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


@dataclass(frozen=True)
class Entrance:
    """`Door` gives the context its lease."""

    app: ASGIApp
    manager: AdapterManager
    guard: Guard
    new_window: Callable[[], Window]
    scrapes: Scrapes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_headers(message, context)
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                # The client may send its next request as soon as it has this.
                context.turn.close()
            await send(message)

        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        scope = self.guard.access.with_caller(scope)
        with ExitStack() as stack:
            context = Context(self.manager, stack, self.new_window())
            stack.callback(current_context.reset, current_context.set(context))
            try:
                context.caller = await self.guard.admit(scope, context.turn)
            except RefusalError as error:
                return await error_response(error)(scope, receive, send_with_headers)
            is_scrape = METRICS.fullmatch(route_of(scope))
            app = (is_scrape and await self.scrapes.answer(scope)) or self.app
            return await app(scope, receive, send_with_headers)


def _add_headers(start: Message, context: Context) -> None:
    headers, lease = MutableHeaders(scope=start), context.lease
    if start["status"] in _WORTH_RETRYING:
        headers.setdefault("Retry-After", _RETRY_AFTER_SECONDS)
    if lease and start["status"] >= HTTPStatus.BAD_REQUEST:
        lease.failed = True
    elif lease and lease.versions and context.is_claimed:
        headers[VERSIONS_HEADER] = str(lease)
