"""The one context of an HTTP request: who calls, and a lease that ends when the request does."""

import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from contextvars import ContextVar

from adapter_commons.errors import RefusalError, RequestError, quote
from adapter_commons.identity.adapter import InlinePrompt
from adapter_commons.identity.callers import Caller
from adapter_server.http.routes import Rule
from adapter_server.http.traces import Trace
from adapter_server.serving.lease import Lease
from adapter_server.serving.leasing import Leasing
from adapter_server.serving.records import Account
from adapter_server.tenants.allowances import Allowance
from adapter_server.tenants.sequences import SequenceBudget


class Context:
    def __init__(
        self,
        leasing: Leasing,
        stack: ExitStack,
        caller: Caller,
        rule: Rule,
        budget: SequenceBudget,
        allowance: Allowance | None,
    ) -> None:
        self.caller, self.rule, self.account = caller, rule, Account(caller)
        # What the request's prompts share, and what its tenant's requests share.
        self.budget, self.allowance = budget, allowance
        # The first stack closes when the route has returned. The second closes just before the
        # reply's end is sent, since the client may then send its next request at once.
        self.stack, self.running = stack, stack.enter_context(ExitStack())
        # The lease on the adapters that the body names. None on a route that applies none.
        self.lease: Lease | None = None
        self.model = ""
        # None on a route that takes no prompts.
        self.trace: Trace | None = None
        # Whether a route has asked for the lease. Only then does the request count as a use.
        self.is_claimed = False
        self._leasing = leasing
        self._refusal: RefusalError | None = None

    async def take_lease(
        self,
        model: str,
        soft_prompt: InlinePrompt | None,
        prepare: Callable[[Lease], Awaitable[object]],
        user: str | None = None,
    ) -> None:
        """A refusal waits for the route, which answers in its own API's shape."""
        self.model, self.account.model = model, model or self.account.model
        await self._leasing.catch_up(model, self.caller)
        try:
            lease = self._leasing.lease(
                model, soft_prompt, caller=self.caller, user=user, account=self.account
            )
            self.lease = self.stack.enter_context(lease)
            started = time.monotonic()
            await prepare(self.lease)
            self.account.waits.tokenizer_s = time.monotonic() - started
        except RefusalError as error:
            self._refusal = error
            if self.lease:
                self._leasing.count_refusal(self.account, self.lease.versions, error)

    def caller_who_reads(self, model: str) -> Caller:
        """Refuses one who may not look into that name."""
        self._leasing.registry.check_reads(model.partition("@")[0], self.caller)
        return self.caller

    def caller_who_manages(self, model: str) -> Caller:
        self._leasing.registry.check_manages(model.partition("@")[0], self.caller)
        return self.caller

    def lease_on(self, model: str | None) -> Lease:
        """The lease for the `model` that a route has read. A wrong one is never returned."""
        leasing = self._leasing
        if self._refusal:
            raise self._refusal
        if self.lease and (model == self.model or all(map(leasing.is_base, (model, self.model)))):
            if not self.is_claimed:
                self.is_claimed = True
                self.running.enter_context(leasing.counting(self.lease))
            return self.lease
        lease = self.stack.enter_context(leasing.lease(model, caller=self.caller))
        if lease.versions or (self.lease and self.lease.selection.adapters):
            raise RequestError(f"this route cannot apply {quote(model)}; name the base model")
        return lease


current_context: ContextVar[Context] = ContextVar("context")


def current_caller() -> Caller:
    """Fails outside of a request, so that no tenant's work passes for the operator's."""
    return current_context.get().caller


def current_tenant() -> str:
    """For sharing threads, where a call from Python counts as the operator's."""
    context = current_context.get(None)
    return context.caller.prefix if context else ""
