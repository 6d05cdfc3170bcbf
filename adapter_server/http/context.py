"""The one context of an HTTP request: who calls, and a lease that ends when the request does."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cached_property

from adapter_commons.errors import RefusalError, RequestError, quote
from adapter_commons.identity.adapter import InlinePrompt
from adapter_commons.identity.callers import Caller
from adapter_server.http.routes import Rule
from adapter_server.manager import AdapterManager
from adapter_server.serving.lease import Lease
from adapter_server.tenants.allowances import Allowance
from adapter_server.tenants.ledger import Bill
from adapter_server.tenants.sequences import Window


class Context:
    def __init__(
        self,
        manager: AdapterManager,
        stack: ExitStack,
        caller: Caller,
        rule: Rule,
        window: Window,
        allowance: Allowance | None,
    ) -> None:
        self.caller, self.rule = caller, rule
        # What the request's prompts share, and what its tenant's requests do.
        self.window, self.allowance = window, allowance
        # What ends with the request, and its place among those of its key, which ends sooner.
        self.stack, self.turn = stack, stack.enter_context(ExitStack())
        # On the adapters that its body names. None on a route that applies none.
        self.lease: Lease | None = None
        self.model = ""
        # Whether a route has asked for the lease. Only then does the request count as a use.
        self.is_claimed = False
        self._manager = manager
        self._refusal: RefusalError | None = None

    @cached_property
    def bill(self) -> Bill:
        model = self.model or self._manager.base.served_names[0]
        return Bill(self._manager.ledger, self.caller, model)

    async def take_lease(
        self,
        model: str,
        soft_prompt: InlinePrompt | None,
        prepare: Callable[[Lease], Awaitable[object]],
        user: str | None = None,
    ) -> None:
        """A refusal waits for the route, which answers in its own API's shape."""
        self.model, leasing = model, self._manager.leasing
        await leasing.catch_up(model, self.caller)
        try:
            lease = leasing.lease(
                model,
                soft_prompt,
                counted=False,
                caller=self.caller,
                user=user,
                counts_refusal=True,
            )
            self.lease = self.stack.enter_context(lease)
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
                self.lease.count(self.stack)
            return self.lease
        lease = self.stack.enter_context(leasing.lease(model, counted=False, caller=self.caller))
        if lease.versions or (self.lease and self.lease.selection.adapters):
            raise RequestError(f"this route cannot apply {quote(model)}; name the base model")
        return lease


current_context: ContextVar[Context] = ContextVar("context")


def current_caller() -> Caller:
    """Fails outside of a request, so that no tenant's work passes for the operator's."""
    return current_context.get().caller


def tenant_for_turns() -> str:
    """For sharing threads, where a call from Python counts as the operator's."""
    context = current_context.get(None)
    return context.caller.prefix if context else ""
