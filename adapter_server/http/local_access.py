"""A server without any key opens its admin routes to programs on its own machine."""

import ipaddress

from starlette.requests import Request
from starlette.types import Scope

from adapter_commons.errors import ForbiddenError

_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")
_SET_KEY = "restart the server with --admin-key"


def check_is_local(bound_host: str | None, scope: Scope) -> None:
    """`bound_host` is None for a Unix socket."""
    if bound_host is not None and not _is_loopback(bound_host):
        raise ForbiddenError(f"admin routes are closed beyond loopback; {_SET_KEY}")
    if not _is_own_origin(Request(scope)):
        raise ForbiddenError(f"admin routes are closed to other origins and hosts; {_SET_KEY}")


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
