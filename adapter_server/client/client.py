"""`Client`: the admin routes from Python."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date
from os import PathLike
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any, BinaryIO
from zipfile import ZipFile

from adapter_commons.catalog.reports import Event, UsageRow
from adapter_commons.errors import UnavailableError, naming_adapter, quote_some, reading_source
from adapter_commons.sources.archives import new_path
from adapter_commons.sources.companions import adapter_files
from adapter_commons.sources.marks import can_upload
from adapter_commons.sources.source import parse_source
from adapter_server.client import uploading
from adapter_server.client.api import Connection, Json, route
from adapter_server.client.changing import Changing, given
from adapter_server.client.declaring import Application
from adapter_server.client.keys import Keeping
from adapter_server.client.state_file import as_yaml
from adapter_server.client.upkeep import Upkeep
from adapter_server.replies import (
    AdapterInfo,
    Difference,
    Feedback,
    Part,
    Removal,
    ReplicaInfo,
    ReplicaList,
    SlotList,
    Timeline,
)


class Client(Changing, Keeping, Upkeep):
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
        rows = self._server.pages("/v1/adapters", query, lambda rows: {"after": rows[-1]["name"]})
        return [AdapterInfo(**row) for row in rows]

    def get_adapter(self, name: str) -> AdapterInfo:
        return AdapterInfo(**self._server.call("GET", route("adapters", name)))

    def rollback_adapter(
        self, name: str, version: int | None = None, *, if_match: str | None = None
    ) -> AdapterInfo:
        """Without a `version` it undoes the last release, and a repeat changes nothing."""
        target = f"{route('adapters', name)}/rollback"
        return AdapterInfo(**self._server.call("POST", target, if_match, json={"version": version}))

    def remove_adapter(self, name: str, *, if_match: str | None = None) -> Removal:
        """All its versions, or `name@N` alone."""
        return Removal(**self._server.call("DELETE", route("adapters", name), if_match))

    def send_feedback(self, id: str, score: float) -> Feedback:
        """Counts for the version that wrote the reply with that `id`. A higher score is better."""
        return Feedback(
            **self._server.call("POST", "/v1/feedback", json={"id": id, "score": score})
        )

    def list_figures(self, name: str) -> Timeline:
        return Timeline(**self._server.call("GET", route("figures", name)))

    def start_rollout(
        self, name: str, version: int, *, if_match: str | None = None, **plan: Any
    ) -> AdapterInfo:
        """`plan` has any other fields of the route's body, such as `steps`."""
        target, body = route("rollouts", name), {"version": version, **plan}
        return AdapterInfo(**self._server.call("PUT", target, if_match, json=body))

    def advance_rollout(self, name: str, id: int) -> AdapterInfo:
        """Takes the next step if it is due. Call it until the `rollout` is no longer running."""
        return AdapterInfo(**self._server.call("POST", route("rollouts", name), json={"id": id}))

    def stop_rollout(self, name: str, id: int | None = None) -> AdapterInfo:
        target = route("rollouts", name)
        return AdapterInfo(**self._server.call("DELETE", target, params=given(id=id)))

    def export_adapter(
        self, name: str, path: str | PathLike[str], *, part: Part | None = None
    ) -> Path:
        """Writes a new folder that PEFT loads, or its zip if `path` ends in `.zip`."""
        target = new_path(path)
        with TemporaryFile() as archive:
            with self._server.stream(
                "GET", route("exports", name), params=given(part=part)
            ) as reply:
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
        rows = self._server.pages(
            "/v1/events", query, lambda rows: {"after": rows[-1]["id"]}, limit
        )
        return [Event(**row) for row in rows]

    def list_usage(
        self, since: date | str | None = None, until: date | str | None = None
    ) -> list[UsageRow]:
        """By day, key and model. Both days count, in UTC."""
        query = {name: str(day) for name, day in given(since=since, until=until).items()}
        rows = self._server.pages("/v1/usage", query, lambda rows: {"offset": len(rows)})
        return [UsageRow(**row) for row in rows]

    def apply(
        self,
        path: str | PathLike[str],
        *,
        dry_run: bool = False,
        prune: bool = False,
        prefix: str = "",
    ) -> Difference:
        """Makes the adapters match a YAML file. The reply's `data` has those that differed."""
        application = self.plan(path, prune=prune, prefix=prefix)
        return application.difference if dry_run else application.run()

    def plan(
        self, path: str | PathLike[str], *, prune: bool = False, prefix: str = ""
    ) -> Application:
        """`apply` in two steps: look at the result's `difference`, and then call its `run`."""
        file = Path(path).expanduser()
        return Application(self._server, self._send_folder, file, prune=prune, prefix=prefix)

    def declared_state(self, prefix: str = "") -> str:
        """Today's adapters, as a file for `apply`."""
        found = self.list_adapters(search=prefix)
        return as_yaml(each for each in found if each.name.startswith(prefix))

    def _add(self, name: str, what: Json, fields: Json, if_match: str | None) -> AdapterInfo:
        if "source" in what:
            # A folder here is uploaded: the same path on the server may hold something else.
            with naming_adapter(name), reading_source():
                found = parse_source(what["source"], what.get("subfolder"), what.get("revision"))
                folder = found if isinstance(found, Path) and found.is_dir() else None
                is_uploaded = folder and can_upload(adapter_files(folder))
            if folder:
                if is_uploaded:
                    return self._upload(name, folder, fields, if_match)
                # The server reads pickled files only from under its --adapter-roots.
                what = {"source": str(folder.resolve())}
        return self._change("PUT", name, if_match, json=what | fields)

    def _update(self, name: str, fields: Json, if_match: str | None) -> AdapterInfo:
        return self._change("PATCH", name, if_match, json=fields)

    def _change(self, method: str, name: str, if_match: str | None, **body: Any) -> AdapterInfo:
        return AdapterInfo(**self._server.call(method, route("adapters", name), if_match, **body))

    def _upload(self, name: str, folder: Path, fields: Json, if_match: str | None) -> AdapterInfo:
        return AdapterInfo(**self._send_folder(route("adapters", name), folder, fields, if_match))

    def _send_folder(
        self, to: str, folder: Path, fields: Json, if_match: str | None = None
    ) -> Json:
        form = {k: v if isinstance(v, str) else json.dumps(v) for k, v in fields.items()}
        with uploading.files_of(folder) as paths, self._open_all([*paths.values()]) as opened:
            files = [("files", file) for file in zip(paths, opened, strict=True)]
            return self._server.call("PUT", to, if_match, files=files, data=form)

    @contextmanager
    def _open_all(self, files: list[Path]) -> Iterator[list[BinaryIO]]:
        with ExitStack() as stack:
            with reading_source():
                opened: list[BinaryIO] = [stack.enter_context(file.open("rb")) for file in files]
            yield opened
