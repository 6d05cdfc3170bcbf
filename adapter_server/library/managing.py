"""The methods of `LLM` that change and list adapters. `Client` has the same ones."""

from abc import abstractmethod
from collections.abc import Coroutine
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import ValidationError

from adapter_commons.catalog.reports import Event
from adapter_commons.catalog.requests import Arrival, Author, Update
from adapter_commons.errors import RequestError, first_complaint, naming_adapter
from adapter_commons.identity.callers import PYTHON
from adapter_commons.identity.options import Options
from adapter_commons.sources.archives import new_path, write_zip
from adapter_commons.sources.source import parse_source
from adapter_server.client.changing import Changing, Fields
from adapter_server.manager import AdapterManager
from adapter_server.releases.changes import Adding
from adapter_server.releases.description import describe_removal
from adapter_server.replies import AdapterInfo, Part, Removal

ResultT = TypeVar("ResultT")


class Managing(Changing):
    _manager: AdapterManager

    @abstractmethod
    def _call(self, work: Coroutine[Any, Any, ResultT]) -> ResultT:
        """Runs it in the engine's thread."""

    @abstractmethod
    def _check_awake(self) -> None: ...

    def _add(self, name: str, what: Fields, fields: Fields, if_match: str | None) -> AdapterInfo:
        adding, combiner = self._adding(fields, if_match), self._manager.combiner
        if "merge" in what:
            add = combiner.merge(name, what["merge"], adding)
        elif "compose" in what:
            add = combiner.compose(name, what["compose"], adding)
        else:
            with naming_adapter(name):
                found = parse_source(what["source"], what.get("subfolder"), what.get("revision"))
            options = validated(Options, **fields)
            add = self._manager.changes.add(name, found, options=options, adding=adding)
        return self._manager.descriptions.added(self._call(add), adding.arrival)

    def _upload(self, name: str, folder: Path, fields: Fields, if_match: str | None) -> AdapterInfo:
        adding, options = self._adding(fields, if_match, "python"), validated(Options, **fields)
        add = self._manager.changes.add(name, folder, options=options, adding=adding)
        return self._manager.descriptions.added(self._call(add), adding.arrival)

    def _adding(self, fields: Fields, if_match: str | None, source: str | None = None) -> Adding:
        if fields["warm"]:
            self._check_awake()
        return Adding(_author(if_match), validated(Arrival, **fields), source)

    def _update(self, name: str, fields: Fields, if_match: str | None) -> AdapterInfo:
        update = self._manager.changes.update(name, validated(Update, **fields), _author(if_match))
        return self._manager.descriptions.of(self._call(update))

    def rollback_adapter(
        self, name: str, version: int | None = None, *, if_match: str | None = None
    ) -> AdapterInfo:
        """Without a `version` it undoes the last release, and a repeat changes nothing."""
        done = self._call(self._manager.changes.rollback(name, version, _author(if_match)))
        return self._manager.descriptions.rolled_back(*done)

    def remove_adapter(self, name: str, *, if_match: str | None = None) -> Removal:
        """All its versions, or `name@N` alone."""
        dropped = self._call(self._manager.changes.remove(name, author=_author(if_match)))
        return describe_removal(name, dropped)

    def export_adapter(
        self, name: str, path: str | PathLike[str], *, part: Part | None = None
    ) -> Path:
        """Writes a new folder that PEFT loads, or its zip if `path` ends in `.zip`."""
        target = new_path(path)
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, "files") if target.suffix == ".zip" else target
            self._call(self._manager.exporter.export(name, folder, part, PYTHON))
            return target if folder == target else write_zip(folder, target)

    def list_adapters(self) -> list[AdapterInfo]:
        async def listing() -> list[AdapterInfo]:
            descriptions = self._manager.descriptions
            found = descriptions.listed(await descriptions.names())
            # The transient ones come from request objects, and have made-up names.
            return [info for info in found if info.versions and not info.is_transient]

        return self._call(listing())

    def list_events(self, name: str = "", *, after: int = 0) -> list[Event]:
        return self._manager.catalog.events.read(name, after=after)


def validated(schema: Any, **fields: Any) -> Any:
    try:
        return schema(**fields)
    except ValidationError as error:
        raise RequestError(f"{first_complaint(error)}; correct that argument") from error


def _author(if_match: str | None) -> Author:
    return Author(PYTHON, () if if_match is None else [if_match])
