"""Turns `--config FILE.yaml` into flags.

vLLM 0.32's own reader silently drops `--config=FILE` and `enable_lora: false`.
"""

import argparse
import json
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from adapter_commons.errors import StartupError, quote

_ADAPTER_FLAGS = ("--prompt-adapters", "--lora-modules")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves names such as `no`, `007` or `1.10` as they were typed."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{quote(key.value)} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        return node.value if type(value) in (int, float) and str(value) != node.value else value


def expand_config(arguments: list[str], known_flags: Collection[str]) -> list[str]:
    """`arguments` with the file's flags in front, so that the command line wins."""
    finder = argparse.ArgumentParser("adapter-server serve", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path, action="append", default=[])
    found, rest = finder.parse_known_args(arguments)
    from_files = [
        flag for path in found.config for flag in as_flags(_read(path), known_flags, path)
    ]
    # A flag that takes a list would swallow a model name behind it.
    model = rest[:1] if rest and not rest[0].startswith("-") else []
    return [*model, *from_files, *rest[len(model) :]]


def as_flags(
    settings: Mapping[Any, object], known_flags: Collection[str], origin: object
) -> Iterator[str]:
    for key, value in settings.items():
        stem, dot, field = str(key).removeprefix("--").partition(".")
        flag = "--" + stem.replace("_", "-")
        if flag not in known_flags or flag == "--config":
            near = get_close_matches(flag, set(known_flags) - {flag}, n=1)
            remedy = f"did you mean {near[0][2:]!r}?" if near else "remove it"
            raise StartupError(f"{origin}: {quote(key)} is not a setting; {remedy}")
        if dot:
            yield from (f"{flag}.{field}", value if isinstance(value, str) else json.dumps(value))
        elif value is True:
            yield flag
        elif value is False:
            yield from {f"--no-{flag[2:]}"} & set(known_flags)
        elif values := _values(flag, value):
            yield from (flag, *values)


def _values(flag: str, value: object) -> list[str]:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [text for item in value for text in _values(flag, item)]
    if not isinstance(value, dict):
        return [str(value)]
    if flag in _ADAPTER_FLAGS and not {"name", "path"} <= value.keys():
        return [
            json.dumps({"name": name, **source}, default=str)
            if isinstance(source, dict)
            else f"{name}={source or ''}"
            for name, source in value.items()
        ]
    return [json.dumps(value, default=str)]


def _read(path: Path) -> dict[object, object]:
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _Loader) or {}
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check --config") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML; correct this:\n{error}") from error
    if not isinstance(settings, dict):
        raise StartupError(f"{path} must hold `flag: value` lines, as configs/cpu.yaml does")
    return settings
