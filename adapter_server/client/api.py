"""Sends requests to a server, and turns its refusals into errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from ssl import SSLContext
from typing import Any
from urllib.parse import quote as url_quote

import httpx

from adapter_commons import errors
from adapter_commons.errors import RefusalError, quote
from adapter_commons.identity.names import check_name

Json = dict[str, Any]
_PAGE = 1000
# These may take as long as the store or the file is large.
_SLOW_PATHS = ("/v1/apply", "/v1/marks", "/v1/backup", "/v1/store-check", "/v1/purge")
_KINDS = (
    *(errors.UnauthorizedError, errors.ForbiddenError, errors.NotFoundError, errors.BusyError),
    *(errors.ConflictError, errors.StaleError, errors.TooLargeError, errors.UnavailableError),
    errors.StorageError,
)
_BY_STATUS: dict[int, type[RefusalError]] = {kind.status: kind for kind in _KINDS}


class UnreachableError(Exception):
    """No Adapter Server answered, so it is unknown whether a change was made."""


class Connection:
    def __init__(self, url: str, key: str | None, key_flag: str) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        self._key_flag = key_flag

    @cached_property
    def _ssl(self) -> SSLContext:
        """Making one takes longer than a request does."""
        return httpx.create_ssl_context()

    def sessions(self, count: int) -> list[httpx.Client]:
        """Each is for one request at a time, which may wait long for its turn.

        In a client that threads share, httpx may close a connection that one has just taken.
        """
        # A server may be set to close idle connections early, losing a request sent just then.
        limits = httpx.Limits(keepalive_expiry=2)
        shared: Json = {"timeout": httpx.Timeout(1800, connect=5), "headers": self._headers}
        shared |= {"limits": limits, "verify": self._ssl}
        with self.reaching():
            return [httpx.Client(base_url=self._url, **shared) for _ in range(count)]

    def call(self, method: str, path: str, if_match: str | None = None, **options: Any) -> Json:
        with self.stream(method, path, if_match, **options) as reply:
            reply.read()
            body: Json = reply.json()
        return body

    def pages(
        self, path: str, query: Json, onward: Callable[[list[Json]], Json], most: int | None = None
    ) -> list[Json]:
        rows: list[Json] = []
        while most is None or len(rows) < most:
            limit = _PAGE if most is None else min(most - len(rows), _PAGE)
            params = query | {"limit": limit} | (onward(rows) if rows else {})
            page = self.call("GET", path, params=params)
            rows += page["data"]
            if not page["has_more"]:
                break
        return rows

    @contextmanager
    def stream(
        self, method: str, path: str, if_match: str | None = None, **options: Any
    ) -> Iterator[httpx.Response]:
        # An add may download or convert for a long time.
        timeout = httpx.Timeout(None if method == "PUT" or path in _SLOW_PATHS else 300, connect=5)
        headers = self._headers | ({} if if_match is None else {b"If-Match": if_match.encode()})
        url, options = self._url + path, options | {"headers": headers, "timeout": timeout}
        with self.reaching(), httpx.stream(method, url, verify=self._ssl, **options) as reply:
            if not reply.is_success:
                reply.read()
                raise self.refusal(reply)
            yield reply

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise UnreachableError(
                f"no Adapter Server answered at {quote(self._url)} ({type(error).__name__}); "
                "start one, or give --url"
            ) from error

    def refusal(self, reply: httpx.Response) -> Exception:
        try:
            message = str(reply.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            message = ""
        if reply.status_code == HTTPStatus.UNAUTHORIZED and not message.startswith("this key"):
            message = f"the server wants a key; pass the right {self._key_flag}"
        if message:
            return _BY_STATUS.get(reply.status_code, RefusalError)(message)
        return UnreachableError(
            f"{quote(self._url)} answered with status {reply.status_code} "
            f"{quote(reply.reason_phrase)}, but not as an Adapter Server does; check --url, "
            "and any proxy in between"
        )


def route(kind: str, model: str) -> str:
    name, at, pin = model.partition("@")
    check_name(name)
    return f"/v1/{kind}/{url_quote(name)}{at}{url_quote(pin, safe='')}"
