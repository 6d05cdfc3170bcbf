"""`apply`."""

import sys
from argparse import Namespace
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from adapter_server.client.commands import (
    add_managing_flags,
    client_for,
    print_json,
    telling_refusals_apart,
)
from adapter_server.replies import Difference
from adapter_server.terminal import console, say, tracking

_SIGNS = {"add": ("+", "green"), "change": ("~", "yellow"), "remove": ("-", "red")}


def add_apply_command(commands: Any) -> None:
    does = "make the server's adapters match a file"
    parser = commands.add_parser("apply", help=does, description=does)
    add = parser.add_argument
    add("-f", "--file", type=Path, required=True, metavar="FILE.yaml")
    add("--dry-run", action="store_true", help="only show the difference; exit 1 if there is one")
    add("--prune", action="store_true", help="remove the names and candidates that the file lacks")
    add("--prefix", default="", help="the file has only names under it, and only those are pruned")
    add_managing_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: Namespace) -> None:
    with telling_refusals_apart() if args.dry_run else nullcontext():
        application = client_for(args).plan(args.file, prune=args.prune, prefix=args.prefix)
    found = application.difference
    if not args.json:
        _show(found)
    if not args.dry_run:
        found = application.run(tracking("Sending"))
    if args.json:
        print_json(found)
    else:
        _correct(application.difference, found)
        _sum_up(found, is_done=not args.dry_run)
    if args.dry_run and found.data:
        sys.exit(1)


def _show(difference: Difference) -> None:
    for each in difference.data:
        sign, colour = _SIGNS[each.action]
        say(f"{sign} {each.name}", colour)
        for line in each.changes:
            say(f"    {line}")


def _correct(planned: Difference, done: Difference) -> None:
    """Only its upload shows that a source has weights which the name had already."""
    made = {each.name: each.changes for each in done.data}
    for each in planned.data:
        if (changes := made.get(each.name, [])) != each.changes:
            instead = "; ".join(changes) or "no version has changed"
            say(f"{each.name} had some of those weights already: {instead}")


def _sum_up(difference: Difference, *, is_done: bool) -> None:
    for warning in difference.warnings:
        say(f"Warning: {warning}", "yellow")
    counts = Counter[str](each.action for each in difference.data)
    words = ("added", "changed", "removed") if is_done else ("to add", "to change", "to remove")
    parts = [f"{counts[at]} {word}" for at, word in zip(_SIGNS, words, strict=True) if counts[at]]
    summary = ", ".join([*parts, f"{difference.unchanged} unchanged"])
    console.print(f"{summary}." if parts else f"The server matches the file: {summary}.")
