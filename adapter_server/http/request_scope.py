"""Ties leases to the HTTP request, so that they end with it on every path."""

from contextlib import ExitStack
from contextvars import ContextVar
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_server.http.headers import VERSIONS_HEADER
from adapter_server.http.soft_prompt_field import SCOPE_KEY
from adapter_server.lifecycle.lease import Lease
from adapter_server.lifecycle.manager import AdapterManager
from prompt_adapter.inline import decode_soft_prompt

_RETRY_AFTER_SECONDS = "1"
_WORTH_RETRYING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class _Leases:
    def __init__(self, manager: AdapterManager, stack: ExitStack, field: bytes | None) -> None:
        self._manager, self._stack = manager, stack
        # The request's `soft_prompt`, as JSON. It is read only once the key has been checked.
        self.field = field
        self.by_model: dict[str | None, Lease] = {}

    def get(self, model: str | None) -> Lease:
        if model not in self.by_model:
            manager, inline = self._manager, None
            if self.field:
                rows = decode_soft_prompt(self.field, manager.base, manager.limits.slot_tokens)
                inline = manager.inline_prompt(rows)
            self.by_model[model] = self._stack.enter_context(manager.lease(model, inline))
        return self.by_model[model]

    def fail(self) -> None:
        for lease in self.by_model.values():
            lease.failed = True


_current: ContextVar[_Leases] = ContextVar("leases")


def lease_for(model: str | None) -> Lease:
    """The current request's lease. Routes look `model` up many times, and always get this one."""
    return _current.get().get(model)


def has_soft_prompt() -> bool:
    return bool(_current.get().field)


class RequestScope:
    def __init__(self, app: ASGIApp, manager: AdapterManager) -> None:
        self._app = app
        self._manager = manager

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
            leases = _Leases(self._manager, stack, scope.get(SCOPE_KEY))
            stack.callback(_current.reset, _current.set(leases))
            await self._app(scope, receive, send_with_headers)
