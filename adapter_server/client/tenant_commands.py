"""`keys`, `usage` and `events`."""

from argparse import Namespace
from collections.abc import Sequence
from datetime import date
from typing import Any

from adapter_commons.catalog.reports import Event, UsageRow
from adapter_commons.identity.callers import Key, KeyRole
from adapter_server.client.client import Client
from adapter_server.client.commands import add_command
from adapter_server.client.tables import moment, pairs
from adapter_server.replies import CreatedKey
from adapter_server.startup.flags import positive
from adapter_server.terminal import console, error_console, new_table

_BOUNDS = {
    "max_adapters": "names under the prefix",
    "max_bytes": "the size of all their kept versions",
    "max_running": "requests, and sequences in the engine, at once on each replica",
}


def add_tenant_commands(commands: Any) -> None:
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
    keys = commands.add_parser("keys", help="create, list and revoke scoped keys")
    actions = keys.add_subparsers(required=True, metavar="ACTION")
    create = add_command(actions, "create", "create a key, and print it", _create, _show_secret)
    create.add_argument("name", metavar="NAME")
    create.add_argument(
        "--prefix", default="", help="what a tenant's names start with, such as acme/"
    )
    create.add_argument(
        "--role",
        choices=list(map(str, KeyRole)),
        default=str(KeyRole.USE),
        help="what the key may do (%(default)s); all but a monitor key take --prefix",
    )
    for name, meaning in _BOUNDS.items():
        create.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    create.add_argument("--expires-at", metavar="TIME", help="such as 2030-01-31T00:00Z")
    add_command(actions, "list", "list the keys", lambda api, _: api.list_keys(), _show_keys)
    revoke = add_command(
        actions,
        "revoke",
        "revoke a key",
        lambda api, args: api.revoke_key(args.name),
        lambda key: console.print(f"Revoked {key.name}"),
    )
    revoke.add_argument("name", metavar="NAME")


def _create(api: Client, args: Namespace) -> CreatedKey:
    bounds = {name: getattr(args, name) for name in _BOUNDS}
    return api.create_key(args.name, args.prefix, args.role, expires_at=args.expires_at, **bounds)


def _events(api: Client, args: Namespace) -> list[Event]:
    return api.list_events(args.name, limit=args.limit, order="desc")[::-1]


def _show_secret(key: CreatedKey) -> None:
    error_console.print(f"Created {key.name}. Its secret is shown only this once:")
    print(key.key)


def _show_keys(keys: Sequence[Key]) -> None:
    table = new_table("name", "prefix", "role", "quotas", "state")
    for key in keys:
        state = f"expires {moment(key.expires_at)}" if key.expires_at else "in use"
        state = "revoked" if key.revoked_at else "expired" if key.has_expired else state
        bounds = key.model_dump(include=set(_BOUNDS), exclude_none=True)
        table.add_row(key.name, key.prefix, key.role, pairs(bounds), state)
    console.print(table if keys else "No keys. Create one with: adapter-server keys create")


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
        return (pairs(value) if isinstance(value, dict) else str(value or "")) or "none"

    before, after = event.before or {}, event.after or {}
    if "prefix" in after:
        return f"{after['role']} {after['prefix']}"
    changed = [f for f in before | after if shown(before, f) != shown(after, f)]
    return "\n".join(f"{f}: {shown(before, f)} -> {shown(after, f)}" for f in changed)
