import pytest
from starlette.requests import Request

from adapter_commons.errors import ForbiddenError
from adapter_server.http.admin_access import AdminAccess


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
