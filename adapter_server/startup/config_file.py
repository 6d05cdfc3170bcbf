"""Parses the flags of `serve` together with those of `--config FILE.yaml`.

vLLM 0.32's own reader silently drops `--config=FILE` and `enable_lora: false`.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from adapter_commons.errors import StartupError, quote
from adapter_commons.repeated_keys import repeated_key
from adapter_server.startup.repeats import adds_up, refusing_repeats
from adapter_server.startup.unique_keys import UniqueKeysLoader

_ADAPTER_FLAGS = ("--prompt-adapters", "--lora-modules")


class _Typed(str):
    """A number as it was typed. Within a JSON value it counts as the number."""

    number: float


class _Loader(UniqueKeysLoader):
    """Leaves numbers such as `007` or `1.10` as they were typed."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if type(value) not in (int, float) or str(value) == node.value:
            return value
        typed = _Typed(node.value)
        typed.number = value
        return typed


# YAML 1.1 takes `1e-5` for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_with_config(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """The command line wins over the files, and a later file over an earlier one."""
    finder = argparse.ArgumentParser("adapter-server serve", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path, action="append", default=[])
    found, rest = finder.parse_known_args(arguments)
    args, given = parse_once(parser, rest)
    if "model" in given and args.model_tag not in (None, args.model):
        raise StartupError("two base models are given; leave --model out")
    # A flag that takes a list would swallow a model name behind it.
    model = rest[:1] if rest and not rest[0].startswith("-") else []
    flags = rest[len(model) :]
    for path in reversed(found.config):
        settings = _read(path)
        parse_once(parser, list(as_flags(parser, settings, path)))
        by_field = {_action(parser, each, path).dest for each in _fields(flags)}
        kept: dict[str, object] = {}
        for key, value in settings.items():
            dest = _action(parser, key, path).dest
            if dest in by_field and isinstance(value, dict) and "." not in str(key):
                kept |= _by_field(key, value, path)
            elif dest in by_field or dest not in given:
                kept[str(key)] = value
        overridden = set(_fields(flags))
        kept = {key: value for key, value in kept.items() if _spelled(key) not in overridden}
        flags = [*as_flags(parser, kept, path), *flags]
        args, given = parse_once(parser, [*model, *flags])
    return args


def _by_field(key: object, value: Mapping[object, object], path: Path) -> dict[str, str]:
    """vLLM would take a dot, an equals sign or a final plus in a field's name for syntax."""
    if odd := next((field for field in value if re.search(r"[.=]|\+$", str(field))), None):
        raise StartupError(
            f"{path}: {quote(key)} has the key {quote(odd)}, which cannot be written as a flag "
            f"and merged with other fields; give all of {_spelled(key)} in one place"
        )
    return {f"{key}.{field}": _json(each) for field, each in value.items()}


def parse_once(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, Mapping[str, object]]:
    """Also returns the single-valued flags that were given. None may be given twice."""
    for field, count in Counter(_fields(arguments)).items():
        # vLLM adds up the values of a field that ends in a plus.
        if count > 1 and not field.endswith("+"):
            raise StartupError(f"{field} is given twice; give it once")
    for each in arguments:
        text = each.partition("=")[2] if each.startswith("-") else each
        if (key := repeated_key(text)) is not None:
            raise StartupError(f"{quote(key)} is given twice in a flag's JSON; give it once")
    with refusing_repeats(parser) as given:
        return parser.parse_args(arguments), given


def as_flags(
    parser: argparse.ArgumentParser, settings: Mapping[Any, object], origin: object
) -> Iterator[str]:
    for key, value in settings.items():
        action, flag, what = _action(parser, key, origin), _spelled(key), f"{origin}: {quote(key)}"
        if "." in flag:
            yield f"{flag}={value if type(value) is str else _json(value)}"
        elif action.nargs == 0 or (action.nargs == "?" and value is True):
            yield from _switch(action, flag, value, what)
        elif value is False and "off" in (action.choices or ()):
            # YAML reads the word `off` as false.
            yield f"{flag}=off"
        elif action.type is json.loads and isinstance(value, list | tuple):
            yield f"{flag}={_json(value)}"
        elif not (adds_up(action) and value in (None, [], (), {})):
            values = _values(flag, value, what)
            if len(values) > 1 and action.nargs in (None, "?") and not adds_up(action):
                raise StartupError(f"{what} takes one value, not a list; give one")
            if len(values) == 1 or adds_up(action):
                yield from (f"{flag}={each}" for each in values)
            elif any(re.match(r"-\D", each) for each in values):
                # The items may be keys, so the message leaves them out.
                raise StartupError(f"{what} has an item that starts with a dash; change that item")
            else:
                yield from (flag, *values)


def _json(value: object) -> str:
    def plain(node: object) -> object:
        if isinstance(node, dict):
            return {key: plain(each) for key, each in node.items()}
        if isinstance(node, list):
            return list(map(plain, node))
        return node.number if isinstance(node, _Typed) else node

    return json.dumps(plain(value), default=str)


def _spelled(key: object) -> str:
    """A key or a flag as the parser knows it, with any field behind it as it is."""
    stem, dot, field = str(key).partition(".")
    return ("" if stem.startswith("-") else "--") + stem.replace("_", "-") + dot + field


def _fields(arguments: list[str]) -> list[str]:
    """The flags that set one field of a JSON value, such as `--compilation-config.mode`."""
    names = (each.partition("=")[0] for each in arguments if re.match("--?[a-z]", each))
    return [_spelled(name) for name in names if "." in name]


def _action(parser: argparse.ArgumentParser, key: object, origin: object) -> argparse.Action:
    flag, known = _spelled(key).partition(".")[0], parser._option_string_actions
    if flag not in known or flag in ("--config", "--help"):
        near = get_close_matches(flag, set(known) - {flag}, n=1)
        remedy = f"did you mean {near[0].lstrip('-')!r}?" if near else "remove it"
        raise StartupError(f"{origin}: {quote(key)} is not a setting; {remedy}")
    return known[flag]


def _switch(action: argparse.Action, flag: str, value: object, what: str) -> list[str]:
    if not isinstance(value, bool):
        raise StartupError(f"{what} takes true or false; give one of them, or remove the key")
    if value:
        return [flag]
    if isinstance(action, argparse.BooleanOptionalAction):
        return [f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"]
    if action.default == action.const:
        raise StartupError(f"{what} cannot be turned off; remove the key")
    return []


def _values(flag: str, value: object, what: str) -> list[str]:
    if isinstance(value, bool):
        raise StartupError(
            f"{what} takes a value, not {json.dumps(value)}; quote it if it is meant as text"
        )
    if value is None or (isinstance(value, list | tuple) and not value):
        raise StartupError(f"{what} has no value; give one, or remove the key")
    if isinstance(value, list | tuple):
        return [text for item in value for text in _values(flag, item, what)]
    if not isinstance(value, dict):
        return [str(value)]
    if flag not in _ADAPTER_FLAGS:
        return [_json(value)]
    if {"name", "path"} <= value.keys():
        return [json.dumps(value, default=str)]
    return [_entry(name, source, what) for name, source in value.items()]


def _entry(name: object, source: object, what: str) -> str:
    fields = source if isinstance(source, dict) else {"path": source}
    if str(fields.get("name", name)) != str(name):
        raise StartupError(f"{what}: {quote(name)} has a second name; remove its key `name`")
    return json.dumps({"name": name, **fields}, default=str)


def _read(path: Path) -> dict[object, object]:
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _Loader)
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check --config") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML; correct this:\n{error}") from error
    if not isinstance(settings, dict | None):
        raise StartupError(f"{path} must hold `flag: value` lines, as configs/cpu.yaml does")
    return settings or {}
