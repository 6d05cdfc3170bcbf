"""`Client`: the admin routes from Python."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, datetime
from os import PathLike
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any, BinaryIO
from urllib.parse import quote as url_quote
from zipfile import ZipFile

from adapter_commons.catalog.reports import Event, UsageRow
from adapter_commons.errors import UnavailableError, naming_adapter, quote_some, reading_source
from adapter_commons.identity.callers import Key
from adapter_commons.identity.names import check_name
from adapter_commons.sources.archives import new_path
from adapter_commons.sources.source import parse_source
from adapter_server.client import uploading
from adapter_server.client.api import Connection, Json
from adapter_server.client.changing import Changing, given
from adapter_server.replies import (
    AdapterInfo,
    CallerInfo,
    CreatedKey,
    Feedback,
    Part,
    Removal,
    ReplicaInfo,
    ReplicaList,
    SlotList,
    Timeline,
)

_PAGE = 1000


class Client(Changing):
    """A refusal raises a `RefusalError`, whose `status` is the reply's.

    Each change takes `if_match`, the `etag` of an earlier reply. If the adapter has changed since,
    nothing is done, and the status is 412.
    """

    # What to call the key in a refusal.
    _key_name = "key"

    def __init__(self, url: str = "http://127.0.0.1:8000", key: str | None = None) -> None:
        """`key` is the admin key, or a scoped one."""
        self._server = Connection(url, key, self._key_name)

    def list_adapters(
        self, *, search: str = "", loaded: bool = False, hidden: bool = False
    ) -> list[AdapterInfo]:
        query = {"search": search, "loaded": loaded, "hidden": hidden}
        rows = self._pages("/v1/adapters", query, lambda rows: {"after": rows[-1]["name"]})
        return [AdapterInfo(**row) for row in rows]

    def get_adapter(self, name: str) -> AdapterInfo:
        return AdapterInfo(**self._server.call("GET", _route("adapters", name)))

    def rollback_adapter(
        self, name: str, version: int | None = None, *, if_match: str | None = None
    ) -> AdapterInfo:
        """Without a `version` it undoes the last release, and a repeat changes nothing."""
        route = f"{_route('adapters', name)}/rollback"
        return AdapterInfo(**self._server.call("POST", route, if_match, json={"version": version}))

    def remove_adapter(self, name: str, *, if_match: str | None = None) -> Removal:
        """All its versions, or `name@N` alone."""
        return Removal(**self._server.call("DELETE", _route("adapters", name), if_match))

    def send_feedback(self, id: str, score: float) -> Feedback:
        """Counts for the version that wrote the reply with that `id`. A higher score is better."""
        return Feedback(
            **self._server.call("POST", "/v1/feedback", json={"id": id, "score": score})
        )

    def list_figures(self, name: str) -> Timeline:
        return Timeline(**self._server.call("GET", _route("figures", name)))

    def start_rollout(
        self, name: str, version: int, *, if_match: str | None = None, **plan: Any
    ) -> AdapterInfo:
        """`plan` has any other fields of the route's body, such as `steps`."""
        route, body = _route("rollouts", name), {"version": version, **plan}
        return AdapterInfo(**self._server.call("PUT", route, if_match, json=body))

    def advance_rollout(self, name: str, id: int) -> AdapterInfo:
        """Takes the next step if it is due. Call it until the `rollout` is no longer running."""
        return AdapterInfo(**self._server.call("POST", _route("rollouts", name), json={"id": id}))

    def stop_rollout(self, name: str, id: int | None = None) -> AdapterInfo:
        route = _route("rollouts", name)
        return AdapterInfo(**self._server.call("DELETE", route, params=given(id=id)))

    def export_adapter(
        self, name: str, path: str | PathLike[str], *, part: Part | None = None
    ) -> Path:
        """Writes a new folder that PEFT loads, or its zip if `path` ends in `.zip`."""
        target = new_path(path)
        with TemporaryFile() as archive:
            route = _route("exports", name)
            with self._server.stream("GET", route, params=given(part=part)) as reply:
                archive.writelines(reply.iter_bytes())
            if target.suffix == ".zip":
                archive.seek(0)
                with target.open("wb") as copy:
                    copyfileobj(archive, copy)
            else:
                ZipFile(archive).extractall(target)
        return target

    def list_slots(self) -> SlotList:
        return SlotList(**self._server.call("GET", "/v1/slots"))

    def list_replicas(self) -> list[ReplicaInfo]:
        return ReplicaList(**self._server.call("GET", "/v1/replicas")).data

    def wait_for_replicas(self, seconds: float = 30) -> list[ReplicaInfo]:
        """Until every live replica has all changes made so far. A refusal names those that lag."""
        found = ReplicaList(**self._server.call("GET", "/v1/replicas", params={"wait": seconds}))
        if behind := [replica.id for replica in found.data if not replica.has_all_changes]:
            raise UnavailableError(
                f"{quote_some(behind)} lack a change after {seconds:g} s; see those replicas' logs"
            )
        return found.data

    def list_events(
        self, name: str = "", *, after: int = 0, limit: int | None = None, order: str = "asc"
    ) -> list[Event]:
        """Those that follow the event with the id `after`. With `order="desc"`, newest first."""
        query = {"name": name, "after": after, "order": order}
        rows = self._pages("/v1/events", query, lambda rows: {"after": rows[-1]["id"]}, limit)
        return [Event(**row) for row in rows]

    def list_usage(
        self, since: date | str | None = None, until: date | str | None = None
    ) -> list[UsageRow]:
        """By day, key and model. Both days count, in UTC."""
        query = {name: str(day) for name, day in given(since=since, until=until).items()}
        rows = self._pages("/v1/usage", query, lambda rows: {"offset": len(rows)})
        return [UsageRow(**row) for row in rows]

    def create_key(
        self,
        name: str,
        prefix: str = "",
        role: str = "use",
        *,
        max_adapters: int | None = None,
        max_bytes: int | None = None,
        max_running: int | None = None,
        expires_at: datetime | int | str | None = None,
    ) -> CreatedKey:
        """The reply's `key` is the secret, which cannot be read again."""
        moment = int(expires_at.timestamp()) if isinstance(expires_at, datetime) else expires_at
        bounds = given(max_adapters=max_adapters, max_bytes=max_bytes, max_running=max_running)
        body = {"name": name, "prefix": prefix, "role": role, "expires_at": moment, **bounds}
        return CreatedKey(**self._server.call("POST", "/v1/keys", json=body))

    def list_keys(self) -> list[Key]:
        return [Key(**row) for row in self._server.call("GET", "/v1/keys")["data"]]

    def revoke_key(self, name: str) -> Key:
        return Key(**self._server.call("DELETE", _route("keys", name)))

    def get_caller(self) -> CallerInfo:
        return CallerInfo(**self._server.call("GET", "/v1/caller"))

    def _add(self, name: str, what: Json, fields: Json, if_match: str | None) -> AdapterInfo:
        if "source" in what:
            # A folder here is uploaded: the same path on the server may hold something else.
            with naming_adapter(name), reading_source():
                found = parse_source(what["source"], what.get("subfolder"), what.get("revision"))
                folder = found if isinstance(found, Path) and found.is_dir() else None
                is_uploaded = folder and uploading.can_upload(folder)
            if folder:
                if is_uploaded:
                    return self._upload(name, folder, fields, if_match)
                # The server reads pickled files only from under its --adapter-roots.
                what = {"source": str(folder.resolve())}
        return self._change("PUT", name, if_match, json=what | fields)

    def _update(self, name: str, fields: Json, if_match: str | None) -> AdapterInfo:
        return self._change("PATCH", name, if_match, json=fields)

    def _change(self, method: str, name: str, if_match: str | None, **body: Any) -> AdapterInfo:
        return AdapterInfo(**self._server.call(method, _route("adapters", name), if_match, **body))

    def _upload(self, name: str, folder: Path, fields: Json, if_match: str | None) -> AdapterInfo:
        form = {k: v if isinstance(v, str) else json.dumps(v) for k, v in fields.items()}
        with uploading.files_of(folder) as paths, self._open_all([*paths.values()]) as opened:
            files = [("files", file) for file in zip(paths, opened, strict=True)]
            return self._change("PUT", name, if_match, files=files, data=form)

    @contextmanager
    def _open_all(self, files: list[Path]) -> Iterator[list[BinaryIO]]:
        with ExitStack() as stack:
            with reading_source():
                opened: list[BinaryIO] = [stack.enter_context(file.open("rb")) for file in files]
            yield opened

    def _pages(
        self, route: str, query: Json, onward: Callable[[list[Json]], Json], most: int | None = None
    ) -> list[Json]:
        rows: list[Json] = []
        while most is None or len(rows) < most:
            limit = _PAGE if most is None else min(most - len(rows), _PAGE)
            params = query | {"limit": limit} | (onward(rows) if rows else {})
            page = self._server.call("GET", route, params=params)
            rows += page["data"]
            if not page["has_more"]:
                break
        return rows


def _route(kind: str, model: str) -> str:
    name, at, pin = model.partition("@")
    check_name(name)
    return f"/v1/{kind}/{url_quote(name)}{at}{url_quote(pin, safe='')}"
