"""The one context of an HTTP request: who calls, and a lease that ends when the request does."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_commons.errors import RefusalError, RequestError, quote
from adapter_commons.identity.adapter import InlinePrompt
from adapter_server.http.admin_access import AdminAccess
from adapter_server.http.headers import VERSIONS_HEADER
from adapter_server.lifecycle.lease import Lease
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.lifecycle.window import Window

_RETRY_AFTER_SECONDS = "1"
_WORTH_RETRYING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class Context:
    def __init__(self, manager: AdapterManager, stack: ExitStack, window: Window) -> None:
        # What the request's prompts share.
        self.window = window
        # On the adapters that its body names. None on a route that applies none.
        self.lease: Lease | None = None
        self.model = ""
        # Whether a route has asked for the lease. Only then does the request count as a use.
        self.is_claimed = False
        self._manager, self._stack = manager, stack
        self._refusal: RefusalError | None = None

    async def take_lease(
        self,
        model: str,
        soft_prompt: InlinePrompt | None,
        prepare: Callable[[Lease], Awaitable[object]],
    ) -> None:
        """A refusal waits for the route, which answers in its own API's shape."""
        self.model = model
        await self._manager.leasing.catch_up(model)
        try:
            lease = self._manager.leasing.lease(model, soft_prompt, counted=False)
            self.lease = self._stack.enter_context(lease)
            await prepare(self.lease)
        except RefusalError as error:
            self._refusal = error

    def lease_on(self, model: str | None) -> Lease:
        """For a route that has read `model` from the request. Never the wrong adapters."""
        leasing = self._manager.leasing
        if self._refusal:
            raise self._refusal
        if self.lease and (model == self.model or all(map(leasing.is_base, (model, self.model)))):
            if not self.is_claimed:
                self.is_claimed = True
                self.lease.count(self._stack)
            return self.lease
        lease = self._stack.enter_context(leasing.lease(model, counted=False))
        if lease.versions or (self.lease and self.lease.selection.adapters):
            raise RequestError(f"this route cannot apply {quote(model)}; name the base model")
        return lease


current_context: ContextVar[Context] = ContextVar("context")


@dataclass(frozen=True)
class Entrance:
    """The middleware in front of vLLM's own. `Door` gives the context its lease."""

    app: ASGIApp
    manager: AdapterManager
    access: AdminAccess
    new_window: Callable[[], Window]
    before_scrape: Callable[[], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers, lease = MutableHeaders(scope=message), context.lease
                if message["status"] in _WORTH_RETRYING:
                    headers.setdefault("Retry-After", _RETRY_AFTER_SECONDS)
                if lease and message["status"] >= HTTPStatus.BAD_REQUEST:
                    lease.failed = True
                elif lease and lease.versions and context.is_claimed:
                    headers[VERSIONS_HEADER] = str(lease)
            await send(message)

        if scope["type"] == "http":
            scope = self.access.with_caller(scope)
            if scope["path"].rstrip("/").endswith("/metrics"):
                await self.before_scrape()
        with ExitStack() as stack:
            context = Context(self.manager, stack, self.new_window())
            stack.callback(current_context.reset, current_context.set(context))
            await self.app(scope, receive, send_with_headers)
