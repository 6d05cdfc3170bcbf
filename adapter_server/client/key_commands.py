"""`keys` and `quota`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Any

from adapter_commons.errors import RequestError
from adapter_commons.identity.callers import ADMIN
from adapter_commons.identity.keys import Key, KeyRole
from adapter_commons.identity.quotas import Bounds, TenantQuota
from adapter_server.client.client import Client
from adapter_server.client.commands import add_command
from adapter_server.client.tables import moment, pairs
from adapter_server.replies import CreatedKey, KeyInfo, Rotation
from adapter_server.startup.flags import count, duration
from adapter_server.terminal import console, error_console, new_table, say

_BOUNDS = {
    "max_adapters": "names under the prefix",
    "max_bytes": "the size of all their kept versions",
    "max_running": "requests, and sequences in the engine, at once on each replica",
}


def add_key_commands(commands: Any) -> None:
    keys = commands.add_parser("keys", help="create, list, change, rotate and revoke keys")
    actions = keys.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, does: str, call: Any, show: Any) -> ArgumentParser:
        parser = add_command(actions, name, does, call, show)
        parser.add_argument("name", metavar="NAME")
        return parser

    create = action("create", "create a key, and print it", _create, _show_secret)
    create.add_argument(
        "--prefix", default="", help="what a tenant's names start with, such as acme/"
    )
    create.add_argument(
        "--role",
        choices=list(map(str, KeyRole)),
        default=str(KeyRole.USE),
        help="what the key may do (%(default)s); all but a monitor key take --prefix",
    )
    add_command(actions, "list", "list the keys", lambda api, _: api.list_keys(), _show_keys)
    does = "change a key's quotas or expiry; `none` removes one"
    update = action("update", does, _update, lambda key: _show_bounds(key.name, key))
    for parser in (create, update):
        _add_bounds(parser)
        add = parser.add_argument
        example = "such as 2030-01-31T00:00Z"
        add("--expires-at", type=_or_none(str), default=SUPPRESS, metavar="TIME", help=example)
    rotate = action(
        "rotate",
        "give a key a new secret, and print it; the NAME admin is the admin key",
        lambda api, args: api.rotate_key(args.name, args.overlap),
        _show_rotation,
    )
    does = "for how long the old secret still works (1h); give 0 after a leak"
    rotate.add_argument("--overlap", type=duration, default=3600, metavar="TIME", help=does)
    action(
        "revoke",
        "revoke a key",
        lambda api, args: api.revoke_key(args.name),
        lambda key: console.print(f"Revoked {key.name}"),
    )
    does = "list or change the quotas that bind all keys of a tenant; `none` removes one"
    quota = add_command(commands, "quota", does, _quota, _show_quotas)
    quota.add_argument("prefix", nargs="?", metavar="PREFIX", help="such as acme/")
    _add_bounds(quota)


def _add_bounds(parser: ArgumentParser) -> None:
    for name, meaning in _BOUNDS.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=_or_none(count), default=SUPPRESS, metavar="N", help=meaning)


def _or_none(parse: Callable[[str], object]) -> Callable[[str], object]:
    return lambda text: None if text.lower() == "none" else parse(text)


def _terms(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in (*_BOUNDS, "expires_at")}


def _create(api: Client, args: Namespace) -> CreatedKey:
    return api.create_key(args.name, args.prefix, args.role, **_terms(args))


def _update(api: Client, args: Namespace) -> Key:
    if not (terms := _terms(args)):
        raise RequestError("say what to change, as in: keys update NAME --max-running 32")
    return api.update_key(args.name, **terms)


def _quota(api: Client, args: Namespace) -> list[TenantQuota]:
    if bounds := _terms(args):
        return [api.set_quota(args.prefix or "", **bounds)]
    return [quota for quota in api.list_quotas() if quota.prefix.startswith(args.prefix or "")]


def _show_secret(key: CreatedKey) -> None:
    error_console.print(f"Created {key.name}. Its secret is shown only this once:")
    print(key.key)


def _show_rotation(rotation: Rotation) -> None:
    lines = [f"The old secret of {rotation.name} ends at {moment(rotation.old_secret_expires_at)}."]
    if rotation.name == ADMIN.name:
        lines.append("Give the new one to the servers too, as the admin key of their next start.")
    error_console.print(*lines, "The new secret is shown only this once:", soft_wrap=True)
    print(rotation.key)


def _show_keys(keys: Sequence[KeyInfo]) -> None:
    table = new_table("name", "prefix", "role", "quotas", "last used", "state")
    for key in keys:
        state = f"expires {moment(key.expires_at)}" if key.expires_at else "in use"
        state = "revoked" if key.revoked_at else "expired" if key.has_expired else state
        if until := key.old_secret_expires_at:
            state += f"; old secret until {moment(until)}, used {_use(key.old_secret_used_at)}"
        table.add_row(key.name, key.prefix, key.role, _bounds(key), _use(key.last_used_at), state)
    console.print(table if keys else "No keys. Create one with: adapter-server keys create")


def _show_quotas(quotas: Sequence[TenantQuota]) -> None:
    for quota in quotas:
        _show_bounds(quota.prefix, quota)
    if not quotas:
        console.print("No quotas. Set one with: adapter-server quota PREFIX --max-adapters N")


def _show_bounds(whose: str, bounds: Bounds) -> None:
    expiry = getattr(bounds, "expires_at", None)
    ending = f"; expires {moment(expiry)}" if expiry else ""
    say(f"{whose}: {_bounds(bounds) or 'no quota'}{ending}")


def _bounds(bounds: Bounds) -> str:
    return pairs(bounds.model_dump(include=set(_BOUNDS), exclude_none=True))


def _use(seconds: int | None) -> str:
    return moment(seconds) if seconds else "never"
