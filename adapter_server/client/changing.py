"""The methods that add and update adapters, which `Client` and `LLM` share.

They turn their arguments into the fields of the admin routes' bodies. `Client` sends those to a
server, and `LLM` checks them itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from adapter_commons.errors import RequestError
from adapter_server.client import live
from adapter_server.replies import AdapterInfo

Labels = Mapping[str, str] | None
Fields = dict[str, Any]


class Changing(ABC):
    @abstractmethod
    def _add(self, name: str, what: Fields, fields: Fields, if_match: str | None) -> AdapterInfo:
        """`what` has `merge`, or `compose`, or `source` with any `subfolder` and `revision`."""

    @abstractmethod
    def _upload(self, name: str, folder: Path, fields: Fields, if_match: str | None) -> AdapterInfo:
        """Adds files that are this process's own."""

    @abstractmethod
    def _update(self, name: str, fields: Fields, if_match: str | None) -> AdapterInfo: ...

    def add_adapter(
        self,
        name: str,
        source: str | PathLike[str] | Any,
        *,
        activate: bool = True,
        labels: Labels = None,
        warm: bool = False,
        if_match: str | None = None,
        config: Any = None,
        tokenizer: Any = None,
        subfolder: str | None = None,
        revision: str | None = None,
        task: int | None = None,
        scale: float | None = None,
        label_names: Sequence[str] | None = None,
        problem_type: str | None = None,
        value_head: str | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
    ) -> AdapterInfo:
        """Adds a version. The reply has its `added_version`, and any `dropped_versions`.

        `source` is a `PeftModel`, a state dict with its `config`, a folder here or on the server, a
        Hub id or an `s3://` URL. A `tokenizer` may go with the first two.
        """
        fields = _arrival(activate, labels, warm) | given(task=task, scale=scale)
        fields |= given(label_names=label_names, problem_type=problem_type, value_head=value_head)
        fields |= given(pooling=pooling, normalize=normalize)
        if not live.is_live(source, config, tokenizer):
            where = given(source=str(source), subfolder=subfolder, revision=revision)
            return self._add(name, where, fields, if_match)
        if subfolder or revision:
            raise RequestError("weights in memory have no subfolder and revision; leave those out")
        with live.saved(source, config, tokenizer) as saved:
            return self._upload(name, saved, fields, if_match)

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
        return self._add(name, {"merge": dict(weights)}, _arrival(activate, labels, warm), if_match)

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
        what = {"compose": [lora, prompt]}
        return self._add(name, what, _arrival(activate, labels, warm), if_match)

    def update_adapter(
        self,
        name: str,
        *,
        current: int | None = None,
        aliases: Mapping[str, int | None] | None = None,
        traffic: Mapping[int, float] | None = None,
        labels: Mapping[str, str | None] | None = None,
        keep_loaded: bool | None = None,
        shared: bool | None = None,
        if_match: str | None = None,
    ) -> AdapterInfo:
        """All in one transaction. `traffic={}` ends a split, and None removes an alias or a label.

        Labels go on the current version, unless `name` is `name@N`.
        """
        maps = given(aliases=aliases, traffic=traffic, labels=labels)
        body = given(current=current, keep_loaded=keep_loaded, shared=shared)
        return self._update(name, body | {field: dict(maps[field]) for field in maps}, if_match)


def given(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _arrival(activate: bool, labels: Labels, warm: bool) -> Fields:
    return {"activate": activate, "labels": dict(labels or {}), "warm": warm}
