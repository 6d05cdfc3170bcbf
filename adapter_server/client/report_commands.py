"""`usage` and `events`."""

from argparse import Namespace
from collections.abc import Sequence
from datetime import date
from typing import Any

from adapter_commons.catalog.reports import Action, Event, UsageRow
from adapter_server.client.client import Client
from adapter_server.client.commands import add_command
from adapter_server.client.tables import moment, pairs
from adapter_server.startup.flags import positive
from adapter_server.terminal import console, new_table


def add_report_commands(commands: Any) -> None:
    events = add_command(commands, "events", "list who changed what", _events, _show_events)
    events.add_argument("name", nargs="?", default="", metavar="NAME")
    events.add_argument("--limit", type=positive, default=100, metavar="N", help="the last N (100)")
    usage = add_command(
        commands,
        "usage",
        "count requests and tokens by day, key and model",
        lambda api, args: api.list_usage(args.since, args.until),
        _show_usage,
    )
    for flag, which in (("--since", "first"), ("--until", "last")):
        help = f"the {which} day, in UTC"
        usage.add_argument(flag, type=date.fromisoformat, metavar="YYYY-MM-DD", help=help)


def _events(api: Client, args: Namespace) -> list[Event]:
    return api.list_events(args.name, limit=args.limit, order="desc")[::-1]


def _show_usage(rows: Sequence[UsageRow]) -> None:
    table = new_table("day", "key", "model", "requests", "prompt tokens", "completion tokens")
    for row in rows:
        counts = (row.requests, row.prompt_tokens, row.completion_tokens)
        table.add_row(str(row.day), row.key, row.model, *map(str, counts))
    console.print(table if rows else "No requests on those days.")


def _show_events(events: Sequence[Event]) -> None:
    table = new_table("time", "actor", "action", "name", "change")
    for event in events:
        table.add_row(moment(event.time), event.actor, event.action, event.name, _change(event))
    console.print(table if events else "No events.")


def _change(event: Event) -> str:
    def shown(state: dict[str, Any], field: str) -> str:
        value = state.get(field)
        if field == "versions":
            return ",".join(value or ()) or "none"
        if isinstance(value, dict):
            return pairs(value) or "none"
        return "none" if value is None or value is False else str(value)

    before, after = event.before or {}, event.after or {}
    if event.action in (Action.ROTATE_KEY, Action.RESTORE):
        return ""
    if event.action == Action.PURGE:
        return pairs(before)
    if event.action in (Action.CREATE_KEY, Action.REVOKE_KEY):
        return f"{after['role']} {after['prefix']}"
    changed = [f for f in before | after if shown(before, f) != shown(after, f)]
    return "\n".join(f"{f}: {shown(before, f)} -> {shown(after, f)}" for f in changed)
