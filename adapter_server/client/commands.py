"""`add`, `list`, `show`, `rollback` and `remove`."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from adapter_commons.errors import naming_adapter, reading_source
from adapter_commons.peft_layout import WEIGHTS_FILE, locate
from adapter_commons.sources import parse_source
from adapter_server.client import tables
from adapter_server.client.api import AdminClient, Json, UnreachableError
from adapter_server.startup.flags import add_admin_key_flag

Call = Callable[[AdminClient, Namespace], Any]
_UNREACHABLE_EXIT = 3


def add_client_commands(commands: Any) -> None:
    """`commands` is what `add_subparsers` returned. Each command sets `run`."""

    def command(name: str, does: str, call: Call, show: Callable[..., None]) -> ArgumentParser:
        parser: ArgumentParser = commands.add_parser(name, help=does, description=does)
        if name != "list":
            parser.add_argument("name", metavar="NAME")
        parser.add_argument(
            "--url",
            default=os.environ.get("ADAPTER_SERVER_URL", "http://127.0.0.1:8000"),
            help="the server (ADAPTER_SERVER_URL, or http://127.0.0.1:8000)",
        )
        add_admin_key_flag(parser)
        parser.add_argument("--json", action="store_true", help="print the reply as JSON")
        parser.set_defaults(run=lambda args: _run(args, call, show))
        return parser

    add = command("add", "add or replace an adapter", _add, tables.show_current)
    add.add_argument(
        "source", metavar="SOURCE", help="a folder, here or on the server, or a Hub id"
    )
    add.add_argument("--subfolder", help="where the adapter is within SOURCE")
    add.add_argument("--revision", help="a branch, tag or commit on the Hub")
    command("list", "list the adapters", lambda api, _: list(api.adapters()), tables.show_list)
    command("show", "describe an adapter", lambda api, a: api.show(a.name), tables.show_adapter)
    rollback = command(
        "rollback",
        "make an earlier version current",
        lambda api, args: api.rollback(args.name, args.version),
        tables.show_current,
    )
    rollback.add_argument("--version", type=int, metavar="N", help="default: the previous one")
    command("remove", "remove an adapter", lambda api, a: api.remove(a.name), tables.show_removal)


def _run(args: Namespace, call: Call, show: Callable[..., None]) -> None:
    try:
        reply = call(AdminClient(args.url, args.admin_key), args)
    except UnreachableError as error:
        print(f"adapter-server: {error}", file=sys.stderr)
        sys.exit(_UNREACHABLE_EXIT)
    if args.json:
        print(json.dumps(reply, indent=2))
    else:
        show(reply)


def _add(api: AdminClient, args: Namespace) -> Json:
    """A local folder is uploaded: the same path on the server may hold something else."""
    with naming_adapter(args.name), reading_source():
        source = parse_source(args.source, args.subfolder, args.revision)
        folder = locate(source) if isinstance(source, Path) and source.is_dir() else None
    if folder is None:
        return api.add(args.name, args.source, args.subfolder, args.revision)
    if not (folder / WEIGHTS_FILE).exists():
        # The server reads an old .bin file only from under its --adapter-roots.
        return api.add(args.name, str(folder.resolve()), None, None)
    errors = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=errors, disable=not errors.is_terminal) as progress:
        return api.upload(args.name, folder, progress)
