"""Ties leases to the HTTP request, so that they end with it on every path."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_server.lifecycle.lease import Lease
from adapter_server.lifecycle.manager import AdapterManager

VERSIONS_HEADER = "X-Adapter-Versions"
_RETRY_AFTER_SECONDS = "1"


class _Leases:
    def __init__(self, manager: AdapterManager, stack: ExitStack) -> None:
        self._manager, self._stack = manager, stack
        self.by_model: dict[str, Lease] = {}

    def get(self, model: str) -> Lease:
        if model not in self.by_model:
            self.by_model[model] = self._stack.enter_context(self._manager.lease(model))
        return self.by_model[model]

    def fail(self) -> None:
        for lease in self.by_model.values():
            lease.failed = True


_current: ContextVar[_Leases] = ContextVar("leases")


def lease_for(model: str) -> Lease:
    """The current request's lease. Routes look `model` up many times, and always get this one."""
    return _current.get().get(model)


class RequestScope:
    def __init__(self, app: ASGIApp, manager: AdapterManager) -> None:
        self._app = app
        self._manager = manager

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if message["status"] == HTTPStatus.TOO_MANY_REQUESTS:
                    headers.setdefault("Retry-After", _RETRY_AFTER_SECONDS)
                if message["status"] >= HTTPStatus.BAD_REQUEST:
                    leases.fail()
                elif leases.by_model:
                    headers[VERSIONS_HEADER] = ", ".join(map(str, leases.by_model.values()))
            await send(message)

        with self._leases() as leases:
            await self._app(scope, receive, send_with_headers)

    @contextmanager
    def _leases(self) -> Iterator[_Leases]:
        with ExitStack() as stack:
            leases = _Leases(self._manager, stack)
            stack.callback(_current.reset, _current.set(leases))
            yield leases
