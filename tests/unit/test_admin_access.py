import asyncio
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from adapter_commons.errors import ForbiddenError, UnauthorizedError
from adapter_server.http.admin_access import AdminAccess
from adapter_server.http.guard import Guard
from adapter_server.lifecycle.keyring import Keyring


def request(**headers):
    headers = {"host": "127.0.0.1:8000", **headers}
    raw = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return Request({"type": "http", "scheme": "http", "path": "/", "headers": raw})


@pytest.mark.parametrize(
    ("bound", "keys", "headers", "allowed"),
    [
        ("127.0.0.1", [], {}, True),
        ("::1", [], {"host": "[::1]:8000"}, True),
        (None, [], {"host": "localhost"}, True),
        (
            "localhost",
            [],
            {"origin": "http://127.0.0.1:8000", "sec_fetch_site": "same-origin"},
            True,
        ),
        ("0.0.0.0", [], {}, False),
        ("", [], {}, False),
        ("127.0.0.1", ["inference"], {}, False),
        ("127.0.0.1", [], {"origin": "http://127.0.0.1:3000"}, False),
        ("127.0.0.1", [], {"origin": "null"}, False),
        ("127.0.0.1", [], {"sec_fetch_site": "cross-site"}, False),
        ("127.0.0.1", [], {"host": "a.test:8000", "origin": "http://a.test:8000"}, False),
        ("127.0.0.1", [], {"x_forwarded_for": "192.0.2.1"}, False),
    ],
)
def test_without_a_key_only_local_tools_and_own_pages_get_in(bound, keys, headers, allowed):
    access = AdminAccess(None, keys, bound)
    if allowed:
        assert access.check(request(**headers)) is None
    else:
        with pytest.raises(ForbiddenError, match="--admin-key"):
            access.check(request(**headers))


@pytest.mark.parametrize(
    ("requires_key", "is_public", "open_paths"),
    [
        (False, False, {"/health", "/metrics", "/tokenize", "/plugin"}),
        (True, False, {"/health"}),
        (True, True, {"/health", "/metrics"}),
    ],
)
def test_which_routes_need_no_key(requires_key, is_public, open_paths):
    access = AdminAccess("admin", [], "127.0.0.1")
    guard = Guard(access, SimpleNamespace(keyring=Keyring()), requires_key, is_public)

    def passes(path):
        scope = {
            "type": "http",
            "method": "GET",
            "root_path": "/r",
            "path": f"/r{path}",
            "headers": [],
        }
        with suppress(UnauthorizedError):
            return asyncio.run(guard.admit(access.with_caller(scope), ExitStack()))

    assert set(filter(passes, ("/health", "/metrics", "/tokenize", "/plugin"))) == open_paths
