"""The routes, from the client's side."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote as url_quote

import httpx
from rich.progress import Progress

from adapter_commons.errors import RefusalError, quote, reading_source
from adapter_commons.identity.names import check_name
from adapter_commons.sources.peft_layout import COMPANION_FILES, CONFIG_FILE, WEIGHTS_FILE

Json = dict[str, Any]


class UnreachableError(Exception):
    """No Adapter Server answered, so it is unknown whether a change was made."""


class Connection:
    def __init__(self, url: str, key: str | None, key_flag: str) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        self._key_flag = key_flag

    def session(self) -> httpx.Client:
        """For many requests at once, which may wait long for their turn."""
        # The server closes an idle connection after five seconds, losing a request sent just then.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        timeout = httpx.Timeout(1800, connect=5)
        return httpx.Client(
            base_url=self._url, headers=self._headers, limits=limits, timeout=timeout
        )

    def call(self, method: str, path: str, **options: Any) -> Json:
        url = self._url + path
        # An add may download or convert for a long time.
        timeout = httpx.Timeout(None if method == "PUT" else 300, connect=5)
        try:
            reply = httpx.request(method, url, headers=self._headers, timeout=timeout, **options)
            if reply.status_code == httpx.codes.UNAUTHORIZED:
                raise RefusalError(f"the server wants a key; pass the right {self._key_flag}")
            if not reply.is_success:
                raise self._refusal(reply)
            body: Json = reply.json()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise UnreachableError(
                f"no Adapter Server answered at {quote(self._url)} ({type(error).__name__}); "
                "start one, or give --url"
            ) from error
        return body

    def _refusal(self, reply: httpx.Response) -> Exception:
        try:
            return RefusalError(reply.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            return UnreachableError(
                f"{quote(self._url)} answered with status {reply.status_code} "
                f"{quote(reply.reason_phrase)}, but not as an Adapter Server does; check --url, "
                "and any proxy in between"
            )


class AdminClient:
    def __init__(self, url: str, admin_key: str | None) -> None:
        self._server = Connection(url, admin_key, "--admin-key")

    def adapters(self, *, hidden: bool = False) -> Iterator[Json]:
        after = ""
        while True:
            page = self._call("GET", "", params={"limit": 1000, "after": after, "hidden": hidden})
            yield from page["data"]
            if not page["has_more"]:
                return
            after = page["data"][-1]["name"]

    def show(self, name: str) -> Json:
        return self._call("GET", _path(name))

    def add(self, name: str, body: Json) -> Json:
        return self._call("PUT", _path(name), json=body)

    def upload(self, name: str, folder: Path, options: Json, progress: Progress) -> Json:
        with ExitStack() as stack:
            files: list[tuple[str, tuple[str, BinaryIO]]] = []
            with reading_source():
                others = [file for file in COMPANION_FILES if (folder / file).is_file()]
                for file in (CONFIG_FILE, WEIGHTS_FILE, *others):
                    stream = progress.open(folder / file, "rb", description=file)
                    files.append(("files", (file, stack.enter_context(stream))))
            fields = {k: json.dumps(v) if isinstance(v, list) else v for k, v in options.items()}
            return self._call("PUT", _path(name), files=files, data=fields)

    def rollback(self, name: str, version: int | None) -> Json:
        return self._call("POST", f"{_path(name)}/rollback", json={"version": version})

    def remove(self, name: str) -> Json:
        return self._call("DELETE", _path(name))

    def _call(self, method: str, path: str, **options: Any) -> Json:
        return self._server.call(method, f"/v1/adapters{path}", **options)


def _path(name: str) -> str:
    check_name(name)
    return f"/{url_quote(name)}"
