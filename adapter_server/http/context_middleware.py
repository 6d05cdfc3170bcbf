"""The middleware in front of vLLM's own. It checks the key, and opens the request's context."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adapter_commons.errors import RefusalError, UnavailableError
from adapter_server.http.access import AccessControl
from adapter_server.http.context import Context, current_context
from adapter_server.http.headers import ACTIVATED_HEADER, REQUEST_ID_HEADER, VERSIONS_HEADER
from adapter_server.http.picker import Scrapes
from adapter_server.http.reply import Reply
from adapter_server.http.routes import Body
from adapter_server.http.traces import Trace
from adapter_server.serving.leasing import Leasing
from adapter_server.serving.records import Fault
from adapter_server.tenants.allowances import Allowances
from adapter_server.tenants.sequences import SequenceBudget

_RETRY_AFTER_SECONDS = "1"
_WORTH_RETRYING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_STOPPED = "the server stopped before this request ended; send it again"


@dataclass(frozen=True)
class ContextMiddleware:
    """`LeaseMiddleware` later gives the context its lease."""

    app: ASGIApp
    leasing: Leasing
    access: AccessControl
    allowances: Allowances
    new_budget: Callable[[], SequenceBudget]
    scrapes: Scrapes
    logs_requests: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def before_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_headers(message, context)
            elif context and not message.get("more_body"):
                context.running.close()

        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        reply, context = Reply(receive, send, before_send), None
        async with AsyncExitStack() as stack:
            try:
                context = await self._open(scope, reply, stack)
                if context.rule.body is Body.PROMPTS:
                    self._start_counting(scope, context)
                app = (context.rule.is_metrics and await self.scrapes.answer(scope)) or self.app
                await app(scope, reply.receive, reply.send)
            except RefusalError as error:
                reply.stop(error)
            except asyncio.CancelledError:  # The HTTP server does that at the shutdown timeout.
                reply.stop(UnavailableError(_STOPPED))
            await reply.finish(scope)

    async def _open(self, scope: Scope, reply: Reply, stack: AsyncExitStack) -> Context:
        caller, rule = await self.access.admit(scope)
        if allowance := self.allowances.of(caller):
            quotas = self.allowances.running.rooms(caller)
            budget = await stack.enter_async_context(allowance.request(quotas, reply))
        else:
            budget = self.new_budget()
        context = Context(
            self.leasing, stack.enter_context(ExitStack()), caller, rule, budget, allowance
        )
        context.account.model = self.leasing.base.served_names[0]
        context.running.callback(budget.close)
        stack.callback(current_context.reset, current_context.set(context))
        return context

    def _start_counting(self, scope: Scope, context: Context) -> None:
        context.trace = Trace(scope, is_logged=self.logs_requests)
        context.account.observers.append(context.trace.end)
        context.running.enter_context(self.leasing.accounts.kept_open(context.account))
        if context.allowance:
            context.running.enter_context(self.allowances.running.request(context.caller))


def _add_headers(start: Message, context: Context | None) -> None:
    headers = MutableHeaders(scope=start)
    if start["status"] in _WORTH_RETRYING:
        headers.setdefault("Retry-After", _RETRY_AFTER_SECONDS)
    if not (context and (trace := context.trace)):
        return
    headers[REQUEST_ID_HEADER], trace.status = trace.request_id, start["status"]
    if trace.status >= HTTPStatus.BAD_REQUEST:
        is_ours = trace.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        context.account.fail(Fault.FAILURE if is_ours else Fault.MISTAKE)
    elif (lease := context.lease) and lease.versions and context.is_claimed:
        headers[VERSIONS_HEADER] = str(lease)
        if found := lease.activated:
            headers[ACTIVATED_HEADER] = "partly" if len(found) > 1 else str(all(found)).lower()
