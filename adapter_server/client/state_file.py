"""Reads and writes the YAML file of `apply`."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator

from adapter_commons.catalog.requests import MAX_DECLARED, Declaration
from adapter_commons.errors import RefusalError, RequestError, quote
from adapter_commons.identity.complaints import complaint
from adapter_commons.identity.names import check_name
from adapter_commons.identity.options import NO_OPTIONS, WithOptions
from adapter_server.replies import AdapterInfo, VersionInfo
from adapter_server.startup.unique_keys import UniqueKeysLoader

MAX_FILE_BYTES = 2**23
_SHOWN_FAULTS, _SHOWN_DIGITS = 10, 16
_STAND_IN_MARK = "0" * 64


class _Loader(UniqueKeysLoader):
    """Every value stays as it was typed, so that a label such as `0.10` or `no` is that text."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own attribute)
        start: [pair for pair in pairs if pair[0].endswith((":null", ":merge"))]
        for start, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _percent(given: object) -> object:
    return given.removesuffix("%").strip() if isinstance(given, str) else given


def _words(given: object) -> object:
    if isinstance(given, dict):
        raise complaint("", "list the aliases beside the version that they name, as in [prod]")
    return given.replace(",", " ").split() if isinstance(given, str) else given


class _Fields(BaseModel, frozen=True):
    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise complaint("", "give its keys, as in {source: runs/support}")
        for key in given.keys() - cls.model_fields.keys():
            near = get_close_matches(str(key).replace("-", "_").lower(), cls.model_fields, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"use {', '.join(cls.model_fields)}"
            raise complaint("", f"{quote(key)} is no key here; {hint}")
        for key in given.keys() & {"shared", "keep_loaded", "source", "version"}:
            if given[key] is None:
                raise complaint("", f"{key} has no value; give one, or remove the key")
        return {key: value for key, value in given.items() if value is not None}


class VersionEntry(_Fields, WithOptions, frozen=True):
    source: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    version: int | None = None
    digest: str | None = None
    labels: dict[str, str] = {}
    aliases: Annotated[list[str], BeforeValidator(_words)] = []
    traffic: Annotated[float, BeforeValidator(_percent)] = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.source and (self.options != NO_OPTIONS or self.subfolder or self.revision):
            raise complaint("", "options and places belong to a `source`; give one")
        return self

    def declared(self, mark: str | None) -> dict[str, Any]:
        fields = self.model_dump(include={"source", "version", "digest", "labels", "aliases"})
        share = int(self.traffic) if self.traffic.is_integer() else self.traffic
        return {name: v for name, v in (fields | {"mark": mark, "traffic": share}).items() if v}


class NameEntry(VersionEntry, frozen=True):
    keep_loaded: bool | None = None
    shared: bool | None = None
    candidates: list[VersionEntry] = []

    @property
    def versions(self) -> list[VersionEntry]:
        return [self, *self.candidates] if self.declared(None) else [*self.candidates]

    def declaration(self, marks: Iterable[str | None]) -> Declaration:
        """`marks` has one for each of `versions`."""
        versions = [each.declared(mark) for each, mark in zip(self.versions, marks, strict=True)]
        current = versions.pop(0) if self.declared(None) else None
        switches = self.model_dump(include={"keep_loaded", "shared"}, exclude_none=True)
        return Declaration.model_validate({"current": current, "candidates": versions, **switches})


def read_state(path: Path) -> dict[str, NameEntry]:
    """It names the faults of several entries at once."""
    entries, faults = {}, []
    for name, given in _adapters_in(path).items():
        try:
            check_name(name)
            entry = entries[name] = NameEntry.model_validate(given)
            entry.declaration(each.source and _STAND_IN_MARK for each in entry.versions)
        except ValidationError as error:
            first = error.errors()[0]
            # The file has no `current`, counts from 1, and does not name pydantic's forms.
            parts = (at + 1 if isinstance(at, int) else at for at in first["loc"])
            where = [str(at) for at in parts if at not in ("current", "[key]", "constrained-int")]
            faults.append(": ".join(filter(None, (quote(name), " ".join(where), first["msg"]))))
        except RefusalError as error:
            faults.append(str(error))
    refuse_any(path, faults)
    return entries


def refuse_any(path: Path, faults: list[str]) -> None:
    if faults:
        rest = len(faults) - _SHOWN_FAULTS
        lines = [*faults[:_SHOWN_FAULTS], *([f"and {rest} more"] if rest > 0 else [])]
        raise RequestError("\n  ".join([f"nothing was changed, since {path} has faults:", *lines]))


def _adapters_in(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise RequestError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB; split it")
            document = yaml.load(file, _Loader)
    except OSError as error:
        raise RequestError(f"{path} cannot be read ({error.strerror}); check -f") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid YAML; correct this:\n{error}") from error
    top = document if isinstance(document, dict) else {}
    # Anchors need a place, and Docker Compose has made this one usual.
    if others := [key for key in top if key != "adapters" and not str(key).startswith("x-")]:
        raise RequestError(f"{path} has {quote(others[0])} at its top; put all under `adapters:`")
    if not isinstance(adapters := top.get("adapters"), dict):
        raise RequestError(
            f"{path} declares no adapters, and nothing was changed; write `adapters:`, and under "
            "it a line such as `acme/support: {source: runs/support}` for each"
        )
    if len(adapters) > MAX_DECLARED:
        raise RequestError(f"{path} has over {MAX_DECLARED} adapters; use one file for each prefix")
    return adapters


def as_yaml(adapters: Iterable[AdapterInfo]) -> str:
    """A file that changes nothing. The server cannot know where an upload's folder is now."""
    stored = (each for each in adapters if each.versions and not each.is_transient)
    document = {"adapters": {each.name: _entry(each) for each in stored}}
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=120)


def _entry(adapter: AdapterInfo) -> dict[str, Any]:
    # A rollout moves the traffic by itself.
    traffic = {} if adapter.rollout and adapter.rollout.is_running else adapter.traffic

    def fields(version: VersionInfo) -> dict[str, Any]:
        number = version.version
        found = {
            "version": number,
            "digest": version.digest[:_SHOWN_DIGITS],
            "labels": version.labels,
            "aliases": sorted(alias for alias, to in adapter.aliases.items() if to == number),
            "traffic": number != adapter.version and traffic.get(number),
        }
        return {key: value for key, value in found.items() if value}

    in_service = {*adapter.aliases.values(), *traffic}
    entry, candidates = {}, []
    for version in adapter.versions:
        if version.version == adapter.version:
            entry = fields(version)
        elif version.staged or version.version in in_service:
            candidates.append(fields(version))
    more = {"keep_loaded": adapter.keep_loaded, "shared": adapter.shared, "candidates": candidates}
    return entry | {key: value for key, value in more.items() if value}
