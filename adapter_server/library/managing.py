"""The methods of `LLM` that change and list adapters. `Client` has the same ones."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import ExitStack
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
from adapter_commons.sources.source import Source, parse_source
from adapter_server.client import live
from adapter_server.manager import AdapterManager
from adapter_server.releases.changes import Adding
from adapter_server.releases.description import (
    describe_removal,
)
from adapter_server.replies import AdapterInfo, Part, Removal

ResultT = TypeVar("ResultT")
Labels = Mapping[str, str] | None


class Managing(ABC):
    _manager: AdapterManager

    @abstractmethod
    def _call(self, work: Coroutine[Any, Any, ResultT]) -> ResultT:
        """Runs it in the engine's thread."""

    @abstractmethod
    def _check_awake(self) -> None: ...

    def _adding(
        self,
        activate: bool,
        labels: Labels,
        warm: bool,
        if_match: str | None,
        source: str | None = None,
    ) -> Adding:
        if warm:
            self._check_awake()
        arrival = validated(Arrival, activate=activate, labels=labels or {}, warm=warm)
        return Adding(_author(if_match), arrival, source)

    def add_adapter(
        self,
        name: str,
        source: str | PathLike[str] | Any,
        *,
        subfolder: str | None = None,
        revision: str | None = None,
        task: int | None = None,
        scale: float | None = None,
        label_names: Sequence[str] | None = None,
        problem_type: str | None = None,
        value_head: str | None = None,
        activate: bool = True,
        labels: Labels = None,
        warm: bool = False,
        if_match: str | None = None,
        config: Any = None,
        tokenizer: Any = None,
    ) -> AdapterInfo:
        """From a `PeftModel`, a state dict with its `config`, a folder, a Hub id or a bucket."""
        classes = {"label_names": label_names, "problem_type": problem_type}
        options = validated(Options, task=task, scale=scale, value_head=value_head, **classes)
        is_live = live.is_live(source, config, tokenizer)
        adding = self._adding(activate, labels, warm, if_match, "python" if is_live else None)
        with ExitStack() as stack:
            if is_live:
                found: Source = stack.enter_context(live.saved(source, config, tokenizer))
            else:
                with naming_adapter(name):
                    found = parse_source(str(source), subfolder, revision)
            add = self._manager.changes.add(name, found, options=options, adding=adding)
            return self._manager.descriptions.added(self._call(add), adding.arrival)

    def merge_adapters(
        self,
        name: str,
        weights: Mapping[str, float],
        *,
        activate: bool = True,
        labels: Labels = None,
        warm: bool = False,
        if_match: str | None = None,
    ) -> AdapterInfo:
        adding = self._adding(activate, labels, warm, if_match)
        entry = self._call(self._manager.combiner.merge(name, weights, adding))
        return self._manager.descriptions.added(entry, adding.arrival)

    def compose_adapters(
        self,
        name: str,
        lora: str,
        prompt: str,
        *,
        activate: bool = True,
        labels: Labels = None,
        warm: bool = False,
        if_match: str | None = None,
    ) -> AdapterInfo:
        adding = self._adding(activate, labels, warm, if_match)
        entry = self._call(self._manager.combiner.compose(name, [lora, prompt], adding))
        return self._manager.descriptions.added(entry, adding.arrival)

    def update_adapter(
        self,
        name: str,
        *,
        current: int | None = None,
        aliases: Mapping[str, int | None] | None = None,
        traffic: Mapping[int, float] | None = None,
        labels: Mapping[str, str | None] | None = None,
        keep_loaded: bool | None = None,
        if_match: str | None = None,
    ) -> AdapterInfo:
        """In one transaction. `traffic={}` ends a split, and None removes an alias or a label."""
        maps = {"aliases": aliases, "traffic": traffic, "labels": labels}
        given = {field: value for field, value in maps.items() if value is not None}
        update = validated(Update, current=current, keep_loaded=keep_loaded, **given)
        entry = self._call(self._manager.changes.update(name, update, _author(if_match)))
        return self._manager.descriptions.of(entry)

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
