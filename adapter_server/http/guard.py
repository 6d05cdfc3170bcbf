"""Finds out who calls, before anything else looks at a request."""

from contextlib import ExitStack
from dataclasses import dataclass

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import Scope

from adapter_commons.catalog.keys import SECRET_START
from adapter_commons.errors import ForbiddenError, UnauthorizedError, quote
from adapter_commons.identity.callers import ANONYMOUS, Caller
from adapter_server.http import permissions
from adapter_server.http.admin_access import CALLER, AdminAccess, bearer_token
from adapter_server.lifecycle.follower import Follower


@dataclass(frozen=True)
class Guard:
    access: AdminAccess
    follower: Follower
    requires_key: bool
    has_public_metrics: bool

    @property
    def is_locked(self) -> bool:
        """Whether all but the public routes need a key."""
        return self.requires_key or self.follower.keyring.was_used

    async def admit(self, scope: Scope, turn: ExitStack) -> Caller:
        """`scope` comes from `with_caller`. The request counts as running until `turn` closes."""
        route = route_of(scope)
        if self._is_public(route, headers := Headers(scope=scope)):
            return ANONYMOUS
        caller = scope[CALLER] = scope.get(CALLER) or await self._scoped(bearer_token(headers))
        if caller is ANONYMOUS and self.is_locked:
            raise UnauthorizedError(
                "this server needs a key that it knows; send `Authorization: Bearer KEY`"
            )
        if key := caller.key:
            if not permissions.BY_ROLE[key.role].fullmatch(route):
                raise ForbiddenError(
                    f"a key with the role {key.role} may not {quote(route)}; use another key"
                )
            if permissions.RUNS.fullmatch(route):
                turn.enter_context(self.follower.keyring.running(key))
        return caller

    def _is_public(self, route: str, headers: Headers) -> bool:
        """A browser's preflight has no key, and the CORS middleware answers it."""
        if route.startswith("OPTIONS "):
            return "origin" in headers and "access-control-request-method" in headers
        is_scrape = self.has_public_metrics and permissions.METRICS.fullmatch(route)
        return bool(is_scrape or permissions.PUBLIC.fullmatch(route))

    async def _scoped(self, secret: str) -> Caller:
        keyring = self.follower.keyring
        if not secret.startswith(SECRET_START):
            return ANONYMOUS
        if not (caller := keyring.caller(secret)):
            # Another replica may just have made it.
            await self.follower.try_poll()
            if not (caller := keyring.caller(secret)):
                self.follower.check_in_touch()
        return caller or ANONYMOUS


def route_of(scope: Scope) -> str:
    return f"{scope.get('method')} {get_route_path(scope)}"
