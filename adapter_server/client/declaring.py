"""The client's side of `apply`: it marks the sources, and sends those that the server lacks."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from adapter_commons.catalog.requests import MAX_MARKS
from adapter_commons.errors import AdapterError, RefusalError, naming_adapter, quote, reading_source
from adapter_commons.identity.options import Options
from adapter_commons.sources.companions import adapter_files
from adapter_commons.sources.marks import can_upload, folder_mark
from adapter_server.client.api import Connection, Json, route
from adapter_server.client.changing import given
from adapter_server.client.file_hashes import remembered_hashes
from adapter_server.client.state_file import VersionEntry, read_state, refuse_any
from adapter_server.replies import Difference, DraftInfo

_HASHING_THREADS = 4
# Gets a route, a folder and the form's fields.
Upload = Callable[[str, Path, Json], Json]


@dataclass
class _Source:
    name: str
    options: Options
    # A folder here, or else the fields that tell the server where to read.
    place: Path | Json
    mark: str = ""

    @property
    def fields(self) -> Json:
        options = self.options.model_dump(mode="json", exclude_none=True)
        return options if isinstance(self.place, Path) else options | self.place


class Application:
    """One run of `apply`. Making it reads the file, and asks the server for the difference."""

    def __init__(
        self, server: Connection, upload: Upload, path: Path, *, prune: bool, prefix: str
    ) -> None:
        self._server, self._upload = server, upload
        entries = read_state(path)
        wanted = [(name, each) for name in entries for each in entries[name].versions]
        found = _marked(path, wanted)
        self._sources = list(filter(None, found))
        self._mark_remote()
        marks = iter(source.mark if source else None for source in found)
        declared = {
            name: entry.declaration([next(marks) for _ in entry.versions])
            for name, entry in entries.items()
        }
        adapters = {name: d.model_dump(exclude_defaults=True) for name, d in declared.items()}
        self._body = {"adapters": adapters, "prune": prune, "prefix": prefix}
        self.difference = self._ask(dry_run=True)

    def run(self, track: Callable[[list[str]], Iterable[str]] = iter) -> Difference:
        """Returns what it has changed. That is less if a new source had weights that were there."""
        if not (self.difference.data or self.difference.missing):
            return self.difference
        by_mark, warnings = {source.mark: source for source in self._sources}, list[str]()
        missing = set(self.difference.missing)
        for mark in track([mark for mark in by_mark if mark in missing]):
            notes = self._draft(by_mark[mark]).warnings
            warnings += (f"{by_mark[mark].name!r}: {note}" for note in notes)
        seen = {each.name: each.etag for each in self.difference.data}
        return self._ask(seen=seen).model_copy(update={"warnings": warnings})

    def _ask(self, **fields: object) -> Difference:
        return Difference(**self._server.call("POST", "/v1/apply", json=self._body | fields))

    def _mark_remote(self) -> None:
        remote = [source for source in self._sources if not source.mark]
        for start in range(0, len(remote), MAX_MARKS):
            part = remote[start : start + MAX_MARKS]
            body = {"sources": [(source.name, source.fields) for source in part]}
            marks = self._server.call("POST", "/v1/marks", json=body)["data"]
            for source, mark in zip(part, marks, strict=True):
                source.mark = mark

    def _draft(self, source: _Source) -> DraftInfo:
        target = route("drafts", source.name)
        try:
            if isinstance(source.place, Path):
                draft = DraftInfo(**self._upload(target, source.place, source.fields))
            else:
                draft = DraftInfo(**self._server.call("PUT", target, json=source.fields))
            if draft.mark != source.mark:
                raise AdapterError(
                    f"the source of {quote(source.name)} has just changed; try again"
                )
        except RefusalError as error:
            raise type(error)(f"nothing was changed, since {error}") from error
        return draft


def _marked(path: Path, wanted: list[tuple[str, VersionEntry]]) -> list[_Source | None]:
    """For each entry. Only the folders here have their marks yet."""

    def marked(each: tuple[str, VersionEntry]) -> _Source | RefusalError | None:
        name, entry = each
        try:
            with naming_adapter(name), reading_source():
                if not entry.source:
                    return None
                source = _Source(name, entry.options, _place(entry.source, entry, path.parent))
                if isinstance(source.place, Path):
                    source.mark = folder_mark(source.place, source.options, hashed)
                return source
        except RefusalError as error:
            return error

    with remembered_hashes() as hashed, ThreadPoolExecutor(_HASHING_THREADS) as threads:
        found = list(threads.map(marked, wanted))
    refuse_any(path, [str(each) for each in found if isinstance(each, RefusalError)])
    return [each for each in found if not isinstance(each, RefusalError)]


def _place(text: str, entry: VersionEntry, beside: Path) -> Path | Json:
    """A Hub id needs its `hf://`, or a mistyped folder would fetch a stranger's adapter."""
    if "://" in text:
        return given(source=text, subfolder=entry.subfolder, revision=entry.revision)
    if entry.revision:
        raise AdapterError("a folder has no revision; leave it out, or give an hf:// source")
    if not (text + (entry.subfolder or "")).isprintable():
        raise AdapterError(f"{quote(text)} has a control character; put it in single quotes")
    # The same file must work on Windows and elsewhere.
    where, subfolder = (part.replace("\\", "/") for part in (text, entry.subfolder or ""))
    folder = beside / os.path.expanduser(where) / subfolder  # noqa: PTH111 (never raises)
    if folder.exists():
        # The server reads pickled files only from under its --adapter-roots.
        return folder if can_upload(adapter_files(folder)) else {"source": str(folder.resolve())}
    if where.startswith("/") and not where.startswith("//"):
        return given(source=where, subfolder=subfolder or None)
    raise AdapterError(
        f"{quote(str(folder))} does not exist; give a folder relative to the file, "
        "hf://ORG/REPO or s3://BUCKET/FOLDER"
    )
