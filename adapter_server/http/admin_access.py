"""Who may use the admin routes."""

import ipaddress
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from secrets import compare_digest

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import Scope

from adapter_commons.errors import ForbiddenError, UnauthorizedError
from adapter_commons.identity.callers import ADMIN, ANONYMOUS, API_KEY, Caller

CALLER = "adapter_server.caller"
_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")
_SET_KEY = "restart the server with --admin-key"


@dataclass(frozen=True)
class AdminAccess:
    admin_key: str | None
    inference_keys: Sequence[str]
    # None for a Unix socket.
    bound_host: str | None

    def check(self, request: Request) -> None:
        """`Guard` has let a scoped key through only to the routes of its role."""
        if (caller := caller_of(request)).key:
            return
        if self.admin_key:
            if caller is not ADMIN:
                raise UnauthorizedError(
                    "this route needs the admin key; send `Authorization: Bearer KEY`, or pass "
                    "--admin-key to the command"
                )
        elif self.inference_keys:
            raise ForbiddenError(f"admin routes are closed, since --api-key is set; {_SET_KEY}")
        elif self.bound_host is not None and not _is_loopback(self.bound_host):
            raise ForbiddenError(f"admin routes are closed beyond loopback; {_SET_KEY}")
        elif not _is_own_origin(request):
            raise ForbiddenError(f"admin routes are closed to other origins and hosts; {_SET_KEY}")

    def check_inference(self, request: Request) -> None:
        """For a route of ours outside `/v1`, where vLLM does not ask for `--api-key`."""
        if self.inference_keys and caller_of(request) is ANONYMOUS:
            raise UnauthorizedError("this route needs a key; send `Authorization: Bearer KEY`")

    def with_caller(self, scope: Scope) -> Scope:
        """Marks a request that bears the admin key or an `--api-key`.

        vLLM's `--api-key` check knows only `Authorization`, and Anthropic's clients send
        `X-Api-Key`.
        """
        scope = dict(scope)
        headers = MutableHeaders(scope=scope)
        if "x-api-key" in headers:
            headers.setdefault("authorization", f"Bearer {headers['x-api-key']}")
        sent = bearer_token(headers).encode("latin-1")
        if self.admin_key and compare_digest(sent, self.admin_key.encode()):
            scope[CALLER] = ADMIN
        elif any(compare_digest(sent, key.encode()) for key in self.inference_keys):
            scope[CALLER] = API_KEY
        return scope


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope.get(CALLER, ANONYMOUS)
    return caller


def bearer_token(headers: Headers) -> str:
    """Or the password of a URL, which is the only way in which TRL can send a key."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(token).decode("latin-1").partition(":")[2]
    return token if scheme.lower() == "bearer" else ""


def _is_own_origin(request: Request) -> bool:
    """The Host check stops a page whose domain has been pointed at 127.0.0.1, and a proxy."""
    headers = request.headers
    return (
        _is_loopback(request.url.hostname or "")
        and headers.get("origin") in (None, f"{request.url.scheme}://{request.url.netloc}")
        and headers.get("sec-fetch-site") in (None, "none", "same-origin")
        and not any(name.startswith(_PROXY_HEADERS) for name in headers)
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
