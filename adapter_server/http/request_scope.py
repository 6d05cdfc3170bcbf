"""Ties leases to the HTTP request, so that they end with it on every path."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_commons.adapter import InlinePrompt
from adapter_server.generation.window import Window, current_window
from adapter_server.http.headers import VERSIONS_HEADER
from adapter_server.lifecycle.lease import Lease
from adapter_server.lifecycle.manager import AdapterManager

_RETRY_AFTER_SECONDS = "1"
_WORTH_RETRYING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class _Leases:
    def __init__(self, manager: AdapterManager, stack: ExitStack) -> None:
        self._manager, self._stack = manager, stack
        self.soft_prompt: InlinePrompt | None = None
        self.by_model: dict[str | None, Lease] = {}

    def get(self, model: str | None) -> Lease:
        if model not in self.by_model:
            lease = self._manager.lease(model, self.soft_prompt)
            self.by_model[model] = self._stack.enter_context(lease)
        return self.by_model[model]

    def fail(self) -> None:
        for lease in self.by_model.values():
            lease.failed = True


_current: ContextVar[_Leases] = ContextVar("leases")


def lease_for(model: str | None) -> Lease:
    """The current request's lease. Routes look `model` up many times, and always get this one."""
    return _current.get().get(model)


def has_soft_prompt() -> bool:
    return _current.get().soft_prompt is not None


def set_soft_prompt(soft_prompt: InlinePrompt | None) -> None:
    """It goes into each lease of the current request."""
    _current.get().soft_prompt = soft_prompt


class RequestScope:
    def __init__(
        self, app: ASGIApp, manager: AdapterManager, new_window: Callable[[], Window]
    ) -> None:
        self._app, self._manager, self._new_window = app, manager, new_window

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if message["status"] in _WORTH_RETRYING:
                    headers.setdefault("Retry-After", _RETRY_AFTER_SECONDS)
                if message["status"] >= HTTPStatus.BAD_REQUEST:
                    leases.fail()
                elif versions := ", ".join(filter(None, map(str, leases.by_model.values()))):
                    headers[VERSIONS_HEADER] = versions
            await send(message)

        with ExitStack() as stack:
            leases = _Leases(self._manager, stack)
            stack.callback(_current.reset, _current.set(leases))
            stack.callback(current_window.reset, current_window.set(self._new_window()))
            await self._app(scope, receive, send_with_headers)
