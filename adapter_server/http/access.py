"""Finds out who calls, and whether they may. Nothing else checks a key."""

from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from secrets import compare_digest

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import Scope

from adapter_commons.catalog.admin_keys import GivenAdminKey
from adapter_commons.catalog.keys import SECRET_START
from adapter_commons.errors import (
    ForbiddenError,
    MethodError,
    NotFoundError,
    UnauthorizedError,
    quote,
)
from adapter_commons.identity.callers import ADMIN, ANONYMOUS, API_KEY, Caller
from adapter_server.catalog_copy.follower import Follower
from adapter_server.http.local_access import check_is_local
from adapter_server.http.routes import PUBLIC, Rule, Unscoped, methods_of, rule_of


@dataclass(frozen=True)
class AccessControl:
    admin_key: str | None
    inference_keys: Sequence[str]
    # None for a Unix socket.
    bound_host: str | None
    follower: Follower
    has_public_metrics: bool = False

    @cached_property
    def given_admin_key(self) -> GivenAdminKey | None:
        return GivenAdminKey(self.admin_key) if self.admin_key else None

    @property
    def is_locked(self) -> bool:
        """Whether all but the public routes need a key."""
        return bool(self.admin_key or self.inference_keys or self.follower.keyring.was_used)

    async def admit(self, scope: Scope) -> tuple[Caller, Rule]:
        headers = Headers(scope=scope)
        rule = PUBLIC if _is_preflight(scope, headers) else rule_of(scope)
        if rule and (rule is PUBLIC or (rule.is_metrics and self.has_public_metrics)):
            return ANONYMOUS, rule
        caller = await self._caller(_secret_in(headers))
        if caller is ANONYMOUS and self.is_locked:
            raise UnauthorizedError(
                "this server needs a key that it knows; send `Authorization: Bearer KEY`"
            )
        if rule is None:
            raise _no_such_route(scope)
        if caller.key and caller.key.role not in rule.roles:
            raise ForbiddenError(
                f"a key with the role {caller.key.role} may not {_route(scope)}; use another key"
            )
        if rule.unscoped is Unscoped.ADMIN:
            self.check_admin(caller, scope)
        return caller, rule

    def check_admin(self, caller: Caller, scope: Scope) -> None:
        """A scoped key passes, since its role decides."""
        if caller.key or caller is ADMIN:
            return
        if self.admin_key:
            raise UnauthorizedError(
                "this route needs the admin key; send `Authorization: Bearer KEY`, or pass "
                "--admin-key to the command"
            )
        if self.inference_keys:
            raise ForbiddenError(
                "admin routes are closed, since --api-key is set; restart the server with "
                "--admin-key"
            )
        check_is_local(self.bound_host, scope)

    def check_again(self, scope: Scope) -> None:
        """The request's key may have been revoked while its body arrived."""
        self.follower.keyring.caller(_secret_in(Headers(scope=scope)))

    async def _caller(self, secret: str) -> Caller:
        if not (caller := self._known(secret)) and secret.startswith(SECRET_START):
            # Another replica may just have made it.
            await self.follower.try_poll()
            if not (caller := self._known(secret)):
                self.follower.check_in_touch()
        return caller or ANONYMOUS

    def _known(self, secret: str) -> Caller | None:
        keyring = self.follower.keyring
        if self.given_admin_key and self.given_admin_key.admits(secret, keyring.admin_secrets):
            return ADMIN
        sent = secret.encode("latin-1")
        if any(compare_digest(sent, key.encode()) for key in self.inference_keys):
            return API_KEY
        return keyring.caller(secret)


def _secret_in(headers: Headers) -> str:
    """Anthropic's clients send `X-Api-Key`, and TRL can send a key only as a URL's password."""
    if "authorization" not in headers:
        return headers.get("x-api-key", "")
    scheme, _, token = headers["authorization"].partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(token).decode("latin-1").partition(":")[2]
    return token if scheme.lower() == "bearer" else ""


def _is_preflight(scope: Scope, headers: Headers) -> bool:
    """A browser sends it without a key, and the CORS middleware answers it."""
    is_asking = "origin" in headers and "access-control-request-method" in headers
    return scope["method"] == "OPTIONS" and is_asking


def _route(scope: Scope) -> str:
    return quote(f"{scope['method']} {get_route_path(scope)}")


def _no_such_route(scope: Scope) -> NotFoundError | MethodError:
    if methods := methods_of(scope):
        return MethodError(f"this server has no route {_route(scope)}", methods)
    return NotFoundError(f"this server has no route {_route(scope)}; /docs lists those that it has")
