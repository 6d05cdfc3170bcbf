"""`add`, `list`, `show`, `rollback` and `remove`."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.progress import DownloadColumn, Progress

from adapter_commons.errors import naming_adapter, reading_source
from adapter_commons.sources.peft_layout import WEIGHTS_FILE, locate
from adapter_commons.sources.source import parse_source
from adapter_server.client import tables
from adapter_server.client.api import AdminClient, Json
from adapter_server.startup.flags import add_admin_key_flag, add_source_flags, source_options
from adapter_server.terminal import error_console

Call = Callable[[AdminClient, Namespace], Any]


def add_client_commands(commands: Any) -> None:
    """`commands` is what `add_subparsers` returned. Each command sets `run`."""

    def command(name: str, does: str, call: Call, show: Callable[..., None]) -> ArgumentParser:
        parser: ArgumentParser = commands.add_parser(name, help=does, description=does)
        if name != "list":
            parser.add_argument("name", metavar="NAME")
        add_url_flag(parser)
        add_admin_key_flag(parser)
        parser.add_argument("--json", action="store_true", help="print the reply as JSON")
        parser.set_defaults(run=lambda args: _run(args, call, show))
        return parser

    add = command("add", "add or replace an adapter", _add, tables.show_current)
    add.add_argument(
        "source", metavar="SOURCE", help="a folder, here or on the server, a Hub id or an s3:// URL"
    )
    add_source_flags(add)
    listing = command(
        "list",
        "list the adapters",
        lambda api, args: list(api.adapters(hidden=args.hidden)),
        tables.show_list,
    )
    listing.add_argument(
        "--hidden", action="store_true", help="list those whose flag or watched subfolder is gone"
    )
    command("show", "describe an adapter", lambda api, a: api.show(a.name), tables.show_adapter)
    rollback = command(
        "rollback",
        "make an earlier version current",
        lambda api, args: api.rollback(args.name, args.version),
        tables.show_current,
    )
    rollback.add_argument("--version", type=int, metavar="N", help="default: the previous one")
    command("remove", "remove an adapter", lambda api, a: api.remove(a.name), tables.show_removal)


def add_url_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=os.environ.get("ADAPTER_SERVER_URL", "http://127.0.0.1:8000"),
        help="the server (ADAPTER_SERVER_URL, or http://127.0.0.1:8000)",
    )


def add_api_key_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--api-key", default=os.environ.get("VLLM_API_KEY"), help="the inference key (VLLM_API_KEY)"
    )


def _run(args: Namespace, call: Call, show: Callable[..., None]) -> None:
    reply = call(AdminClient(args.url, args.admin_key), args)
    if args.json:
        print(json.dumps(reply, indent=2))
    else:
        show(reply)


def _add(api: AdminClient, args: Namespace) -> Json:
    """A local folder is uploaded: the same path on the server may hold something else."""
    with naming_adapter(args.name), reading_source():
        source = parse_source(args.source, args.subfolder, args.revision)
        folder = locate(source) if isinstance(source, Path) and source.is_dir() else None
    options = source_options(args).model_dump(mode="json", exclude_none=True)
    if folder is None:
        where = {"source": args.source, "subfolder": args.subfolder, "revision": args.revision}
        return api.add(args.name, where | options)
    if not (folder / WEIGHTS_FILE).exists():
        # The server reads pickled files only from under its --adapter-roots.
        return api.add(args.name, {"source": str(folder.resolve()), **options})
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(
        *columns, console=error_console, disable=not error_console.is_terminal
    ) as progress:
        return api.upload(args.name, folder, options, progress)
