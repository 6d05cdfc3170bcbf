"""The subcommands that talk to a running server: what they share, and those for adapters."""

import json
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import to_jsonable_python
from rich.progress import DownloadColumn, Progress

from adapter_commons.errors import RefusalError, RequestError, quote
from adapter_server.client import tables
from adapter_server.client.client import Client
from adapter_server.client.declaring import Application
from adapter_server.replies import AdapterInfo
from adapter_server.startup.flags import (
    add_source_flags,
    key_text,
    positive,
    source_options,
)
from adapter_server.terminal import error_console, say

Call = Callable[[Client, Namespace], Any]
UNDONE_EXIT = 2
_KEYS = {
    "--key": ("a scoped key", "ADAPTER_SERVER_KEY"),
    "--api-key": ("the server's inference key", "VLLM_API_KEY"),
    "--admin-key": ("the server's admin key", "ADAPTER_SERVER_ADMIN_KEY"),
}


class _TerminalClient(Client):
    _key_name = "--admin-key"
    _shows_bars = error_console.is_terminal

    def plan(self, *args: Any, **options: Any) -> Application:
        """`apply` has one bar for all its uploads."""
        self._shows_bars = False
        return super().plan(*args, **options)

    @contextmanager
    def _open_all(self, files: list[Path]) -> Iterator[list[BinaryIO]]:
        columns = (*Progress.get_default_columns(), DownloadColumn())
        bars = Progress(*columns, console=error_console, disable=not self._shows_bars)
        with bars, super()._open_all(files) as opened:
            yield [
                bars.wrap_file(each, file.stat().st_size, description=file.name)
                for file, each in zip(files, opened, strict=True)
            ]


def add_command(
    commands: Any, name: str, does: str, call: Call, show: Callable[..., None]
) -> ArgumentParser:
    """`commands` is what `add_subparsers` returned. The command sets `run`."""
    parser: ArgumentParser = commands.add_parser(name, help=does, description=does)
    add_managing_flags(parser)
    parser.set_defaults(run=lambda args: _run(args, call, show))
    return parser


def add_managing_flags(parser: ArgumentParser) -> None:
    add_url_flag(parser)
    _add_key_flags(parser, "--key", "--admin-key")
    parser.add_argument("--json", action="store_true", help="print the reply as JSON")


def client_for(args: Namespace) -> Client:
    return _TerminalClient(args.url, args.key)


def add_client_commands(commands: Any) -> None:
    command = partial(add_command, commands)

    def change(name: str, does: str, call: Call, show: Any = tables.show_adapter) -> ArgumentParser:
        parser = command(name, does, call, show)
        parser.add_argument("name", metavar="NAME")
        parser.add_argument("--if-match", metavar="ETAG", help="only if `show` still gives this")
        return parser

    add = change("add", "add, replace or stage an adapter", _add, tables.show_current)
    add.add_argument(
        "source", metavar="SOURCE", help="a folder, here or on the server, a Hub id or an s3:// URL"
    )
    add.add_argument("--stage", action="store_true", help="leave the current version as it is")
    add.add_argument("--warm", action="store_true", help="load it before the change is made")
    add.add_argument("--label", type=_pair(str, str), action="append", metavar="KEY=TEXT")
    add_source_flags(add)
    listing = command("list", "list the adapters", _list, _show_list)
    listing.add_argument("--yaml", action="store_true", help="print them as a file for `apply`")
    listing.add_argument("--prefix", default="", help="only the names that start with it")
    listing.add_argument(
        "--hidden",
        action="store_true",
        help="list those that were unloaded or whose source is gone",
    )
    show = command(
        "show", "describe an adapter", lambda api, a: api.get_adapter(a.name), tables.show_adapter
    )
    show.add_argument("name", metavar="NAME")
    promote = change(
        "promote", "make a version current: NAME N, or NAME@N", _promote, tables.show_current
    )
    promote.add_argument("version", nargs="?", metavar="N")
    for name, does, field, pair, metavar in (
        ("alias", "name versions; ALIAS= removes one", "aliases", _pair(str, int), "ALIAS=N"),
        ("label", "label NAME@N; KEY= removes one", "labels", _pair(str, str), "KEY=TEXT"),
        ("split", "share the traffic among versions", "traffic", _pair(int, _share), "N=PERCENT"),
    ):
        parser = change(name, does, partial(_update, field))
        parser.add_argument("pairs", type=pair, nargs="+", metavar=metavar)
    keep = change(
        "keep-loaded",
        "hold an adapter in memory",
        lambda api, a: api.update_adapter(a.name, keep_loaded=not a.off, if_match=a.if_match),
    )
    keep.add_argument("--off", action="store_true", help="stop that")
    share = change(
        "share",
        "let every tenant use an adapter",
        lambda api, args: api.update_adapter(
            args.name, shared=not args.off, if_match=args.if_match
        ),
    )
    share.add_argument("--off", action="store_true", help="stop that")
    rollback = change(
        "rollback",
        "undo the last release once, or make an earlier version current",
        lambda api, args: api.rollback_adapter(args.name, args.version, if_match=args.if_match),
        tables.show_current,
    )
    rollback.add_argument("--version", type=int, metavar="N", help="default: the one live before")
    change(
        "remove",
        "remove an adapter, or retire NAME@N",
        lambda api, args: api.remove_adapter(args.name, if_match=args.if_match),
        tables.show_removal,
    )
    replicas = command(
        "replicas",
        "list the live replicas",
        lambda api, args: api.wait_for_replicas(args.wait) if args.wait else api.list_replicas(),
        tables.show_replicas,
    )
    replicas.add_argument(
        "--wait", type=positive, metavar="SECONDS", help="until all have the changes made so far"
    )
    export = command("export", "save a version for PEFT", _export, _show_export)
    export.add_argument("name", metavar="NAME[@N]")
    export.add_argument("path", metavar="PATH", help="a new folder, or a file that ends in .zip")
    export.add_argument("--part", choices=("weights", "prompt"), help="which half of a pair")


def add_url_flag(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--url",
        default=os.environ.get("ADAPTER_SERVER_URL", "http://127.0.0.1:8000"),
        help="the server (ADAPTER_SERVER_URL, or http://127.0.0.1:8000)",
    )


def add_inference_key_flags(parser: ArgumentParser) -> None:
    """For commands that generate, which any key but a monitor's may do."""
    _add_key_flags(parser, "--key", "--api-key", "--admin-key")


def _add_key_flags(parser: ArgumentParser, *flags: str) -> None:
    """All set `key`, so that any flag wins over every variable. The first variable set counts."""
    found = (os.environ.get(_KEYS[flag][1], "").strip() for flag in flags)
    default = next(filter(None, found), None)
    for flag in flags:
        meaning = "{} ({})".format(*_KEYS[flag])
        parser.add_argument(flag, dest="key", type=key_text, default=default, help=meaning)


def _run(args: Namespace, call: Call, show: Callable[..., None]) -> None:
    report(args, call(client_for(args), args), show)


def report(
    args: Namespace, result: object, show: Callable[..., None], trouble: object = None
) -> None:
    """With any `trouble`, the command exits with 1."""
    (print_json if args.json else show)(result)
    if trouble:
        sys.exit(1)


@contextmanager
def telling_refusals_apart() -> Iterator[None]:
    """For a command whose exit code 1 is a verdict. A refusal must not pass for one."""
    try:
        yield
    except RefusalError as error:
        print(f"adapter-server: {error}", file=sys.stderr)
        sys.exit(UNDONE_EXIT)


def print_json(reply: object) -> None:
    print(json.dumps(to_jsonable_python(reply), indent=2))


def _list(api: Client, args: Namespace) -> list[AdapterInfo] | str:
    if args.yaml and (args.json or args.hidden):
        raise RequestError("--yaml goes with neither --json nor --hidden; leave one out")
    if args.yaml:
        return api.declared_state(args.prefix)
    found = api.list_adapters(search=args.prefix, hidden=args.hidden)
    return [each for each in found if each.name.startswith(args.prefix)]


def _show_list(listed: list[AdapterInfo] | str) -> None:
    if isinstance(listed, str):
        print(listed, end="")
    else:
        tables.show_list(listed)


def _add(api: Client, args: Namespace) -> AdapterInfo:
    labels = {key: text or "" for key, text in args.label or ()}
    if len(labels) < len(args.label or ()):
        raise RequestError("a label is given twice; give each once")
    return api.add_adapter(
        args.name,
        args.source,
        activate=not args.stage,
        labels=labels,
        warm=args.warm,
        if_match=args.if_match,
        subfolder=args.subfolder,
        revision=args.revision,
        **source_options(args).model_dump(mode="json"),
    )


def named_version(command: str, args: Namespace) -> tuple[str, int]:
    """From the arguments NAME N, or NAME@N."""
    name, _, pin = args.name.partition("@")
    if not (pin or args.version or "").isdecimal() or (pin and args.version):
        raise RequestError(f"give one version by its number, as in: {command} {quote(name)} 2")
    return name, int(pin or args.version)


def _promote(api: Client, args: Namespace) -> AdapterInfo:
    name, number = named_version("promote", args)
    return api.update_adapter(name, current=number, if_match=args.if_match)


def _update(field: str, api: Client, args: Namespace) -> AdapterInfo:
    if len(given := dict(args.pairs)) < len(args.pairs):
        raise RequestError("one name or version is given twice; give each once")
    fields: dict[str, Any] = {field: given}
    return api.update_adapter(args.name, if_match=args.if_match, **fields)


def _export(api: Client, args: Namespace) -> dict[str, str]:
    try:
        return {"path": str(api.export_adapter(args.name, args.path, part=args.part))}
    except OSError as error:
        raise RequestError(
            f"{quote(args.path)} cannot be written ({error.strerror}); give another path"
        ) from error


def _show_export(reply: dict[str, str]) -> None:
    say(f"Saved {reply['path']}")


def _share(text: str) -> float:
    share = float(text.removesuffix("%"))
    if not 0 <= share <= 100:
        raise ValueError
    return int(share) if share.is_integer() else share


def _pair(key: Callable[[str], Any], value: Callable[[str], Any]) -> Callable[[str], Any]:
    """An empty value gives None."""

    def parse(text: str) -> tuple[Any, Any]:
        try:
            left, right = text.split("=", 1)
            return key(left), value(right) if right else None
        except ValueError:
            raise ArgumentTypeError(f"{quote(text)} is not of that form") from None

    return parse
