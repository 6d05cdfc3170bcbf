import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from adapter_commons.errors import ForbiddenError, StartupError, UnauthorizedError
from adapter_commons.identity.callers import ANONYMOUS
from adapter_commons.identity.keys import NewKey
from adapter_commons.store.folder import open_store
from adapter_server.catalog_copy.keyring import Keyring
from adapter_server.http.access import AccessControl
from adapter_server.startup.open_server import check_may_be_open

FOLLOWER = SimpleNamespace(keyring=Keyring())


def scope_of(route, **headers):
    headers = {"host": "127.0.0.1:8000", **headers}
    raw = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    method, path = route.split()
    where = {"root_path": "/r", "path": f"/r{path}"}
    return {"type": "http", "scheme": "http", "method": method, **where, "headers": raw}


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
    guard, scope = AccessControl(None, keys, bound, FOLLOWER), scope_of("GET /v1/keys", **headers)
    if allowed:
        assert asyncio.run(guard.admit(scope))[0] is ANONYMOUS
    else:
        with pytest.raises(ForbiddenError, match="--admin-key"):
            guard.check_admin(ANONYMOUS, scope)


_ROUTES = {"GET /health", "GET /metrics", "POST /invocations", "POST /generative_scoring"}


@pytest.mark.parametrize(
    ("admin_key", "api_keys", "is_public", "open_routes"),
    [
        (None, [], False, _ROUTES),
        ("admin", [], False, {"GET /health"}),
        (None, ["client"], False, {"GET /health"}),
        (None, ["client"], True, {"GET /health", "GET /metrics"}),
    ],
)
def test_any_key_closes_all_but_the_probes(admin_key, api_keys, is_public, open_routes):
    guard = AccessControl(admin_key, api_keys, "127.0.0.1", FOLLOWER, is_public)

    def passes(route):
        with suppress(UnauthorizedError):
            return asyncio.run(guard.admit(scope_of(route)))

    assert set(filter(passes, _ROUTES)) == open_routes


def test_another_model_does_not_open_a_server_that_had_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with open_store(None, "org/old", 5) as folder:
        check_may_be_open("org/new")
        folder.catalog.keys.create(NewKey(name="acme", prefix="acme/"), "admin")
    # Its own store keeps that one closed.
    check_may_be_open("org/old")
    with pytest.raises(StartupError, match=r"'org/old' needed keys.* give --admin-key"):
        check_may_be_open("org/new")


@pytest.mark.parametrize("file", ["store.json", "catalog.sqlite"], ids=["moved", "unreadable"])
def test_a_store_with_keys_counts_even_if_its_model_moved_or_it_cannot_be_read(
    tmp_path, monkeypatch, file
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with open_store(None, "org/old", 5) as folder:
        folder.catalog.keys.create(NewKey(name="acme", prefix="acme/"), "admin")
    (folder.path / file).write_text('{"format": 1, "base_model": "org/new"}')
    with pytest.raises(StartupError, match=str(folder.path)):
        check_may_be_open("org/new")
