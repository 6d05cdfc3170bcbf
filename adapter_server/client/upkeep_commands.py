"""`backup`, `restore`, `check-store`, `move-store` and `purge`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from rich.filesize import decimal

from adapter_commons.catalog.reports import Belongings
from adapter_commons.errors import RequestError, quote_some
from adapter_commons.upkeep.backup_file import save_backup
from adapter_commons.upkeep.reports import Backup, BackupInfo, Mending, Restoration, StoreCheck
from adapter_server.client.commands import add_managing_flags, client_for, print_json
from adapter_server.client.tables import moment
from adapter_server.client.upkeep import PurgeReport, check_can_open_stores
from adapter_server.startup.flags import add_catalog_flag, bucket_url, store_place
from adapter_server.terminal import console, new_table, tracking

# Opening a store needs Unix and takes a while to import, so each command imports that itself.
if TYPE_CHECKING:
    from adapter_commons.store.folder import StoreFolder


def add_upkeep_commands(commands: Any) -> None:
    def command(name: str, does: str, run: Callable[[Namespace], None]) -> ArgumentParser:
        parser: ArgumentParser = commands.add_parser(name, help=does, description=does)
        parser.set_defaults(run=run)
        return parser

    backup = command("backup", "save a running server's whole store in one file", _backup)
    backup.add_argument("path", metavar="PATH", help="a new file, or a folder for a dated one")
    check = command("check-store", "find missing, damaged and orphaned files", _check)
    for parser in (backup, check):
        add_managing_flags(parser)
        _add_store_flags(parser, "read this store directly, and ask no server")
    restore = command("restore", "make a new store from a backup", _restore)
    restore.add_argument(
        "path", metavar="PATH", help="a backup, or a folder for its newest dated one"
    )
    _add_store_flags(restore, "a new folder, or s3://BUCKET/PREFIX with --catalog", required=True)
    does = "instead, put missing and damaged files back into a store, which may be in use"
    restore.add_argument("--mend", action="store_true", help=does)
    restore.add_argument("--json", action="store_true", help="print the result as JSON")

    move = command("move-store", "copy a local store into a shared one", _move)
    move.add_argument("folder", type=Path, metavar="DIR", help="the local store")
    does = "s3://BUCKET/PREFIX"
    move.add_argument("--store", type=bucket_url, required=True, metavar="URL", help=does)
    add_catalog_flag(move, required=True)

    purge = command("purge", "delete all that the server has of a tenant", _purge)
    purge.add_argument("prefix", metavar="PREFIX", help="such as acme/")
    purge.add_argument("--yes", action="store_true", help="without it, only say what would go")
    does = "a new CSV file for the tenant's usage (usage-PREFIX-TIME.csv)"
    purge.add_argument("--usage", metavar="FILE", help=does)
    add_managing_flags(purge)


def _add_store_flags(parser: ArgumentParser, does: str, *, required: bool = False) -> None:
    parser.add_argument(
        "--store", type=store_place, required=required, metavar="DIR|URL", help=does
    )
    add_catalog_flag(parser)


def _opened(args: Namespace) -> AbstractContextManager["StoreFolder"]:
    check_can_open_stores()
    from adapter_commons.upkeep.opening import open_anywhere

    return open_anywhere(args.store or "", args.catalog)


def _end(args: Namespace, result: BaseModel, show: Any, trouble: object) -> None:
    (print_json if args.json else show)(result)
    if trouble:
        sys.exit(1)


def _say(text: str, style: str | None = None) -> None:
    console.print(text, style=style, soft_wrap=True)


def _backup(args: Namespace) -> None:
    if args.store or args.catalog:
        with _opened(args) as folder:
            from adapter_commons.upkeep.backing_up import backup_chunks

            backup = save_backup(backup_chunks(folder), args.path)
    else:
        backup = client_for(args).backup(args.path)
    _end(args, backup, _show_backup, backup.lacking)


def _show_backup(backup: Backup) -> None:
    _say(f"Saved {_contents(backup)} in {backup.path} ({decimal(backup.size_bytes)}).")
    _show_lacking(backup)


def _contents(info: BackupInfo) -> str:
    return f"{_some(info.adapters, 'adapter')} with {_some(info.versions, 'version')}"


def _show_lacking(info: BackupInfo) -> None:
    if info.lacking:
        _say(
            f"The backup lacks the files of {quote_some(info.lacking)}, which were missing or "
            "damaged in its store; `adapter-server check-store` says how to mend them.",
            "red",
        )


def _restore(args: Namespace) -> None:
    check_can_open_stores()
    from adapter_commons.upkeep.restoring import mend, restore

    if args.mend:
        mending = mend(args.path, args.store, args.catalog, tracking("Checking"))
        _end(args, mending, _show_mending, mending.unmended)
    else:
        done = restore(args.path, args.store, args.catalog, tracking("Copying"))
        _end(args, done, _show_restoration, done.lacking)


def _show_restoration(done: Restoration) -> None:
    _say(f"Restored {_contents(done)} for {done.base_model}, as of {moment(done.created_at)}.")
    _say(f"New versions start at {done.next_version}, so that no number is given out twice.")
    if done.keys:
        _say("These keys work again. Revoke or rotate those that you have replaced since then:")
        table = new_table("name", "prefix", "role", "secret")
        for key in done.keys:
            secret = f"the one before, until {moment(key.expires_at or 0)}" * bool(key.rotated_at)
            table.add_row(key.name, key.prefix, key.role, secret or "as at the backup")
        console.print(table)
    else:
        _say("It brings back no scoped key.")
    _say(
        "Start its servers with today's admin key, or a secret that you have replaced works again."
    )
    _show_lacking(done)


def _show_mending(mending: Mending) -> None:
    _say(f"Mended {quote_some(mending.mended)}." if mending.mended else "Nothing was mended.")
    if mending.unmended:
        _say(f"This backup lacks the files of {quote_some(mending.unmended)}; try another.", "red")


def _check(args: Namespace) -> None:
    if args.store or args.catalog:
        with _opened(args) as folder:
            from adapter_commons.upkeep.checking import check_store

            found = check_store(folder, track=tracking("Checking"))
    else:
        found = client_for(args).check_store()
    _end(args, found, _show_check, found.findings)


def _show_check(check: StoreCheck) -> None:
    for each in check.findings:
        needed = f", needed by {', '.join(each.versions)}" if each.versions else ""
        _say(f"{each.kind}: {each.path!r}{needed}", "red")
        _say(f"    {each.remedy}")
    faults = _some(len(check.findings), "fault") if check.findings else "no fault"
    _say(f"Checked {_some(check.checked, 'stored adapter')}, and found {faults}.")


def _move(args: Namespace) -> None:
    check_can_open_stores()
    from adapter_commons.shared.move import move_store

    count = move_store(args.folder.expanduser(), args.store.url, args.catalog, tracking("Copying"))
    _say(
        f"Copied {count} adapters to {args.store.url}. {args.folder} still has them; delete it "
        "once the replicas serve."
    )


def _purge(args: Namespace) -> None:
    client = client_for(args)
    plan = client.plan_purge(args.prefix)
    if not args.json:
        _show_plan(plan)
    if not args.yes:
        if args.json:
            print_json(plan)
        raise RequestError("nothing was deleted; to delete all that for good, add --yes")
    done = client.purge(args.prefix, args.usage)
    _end(args, done, _show_purge, done.unfinished)


def _show_plan(plan: Belongings) -> None:
    size = f"{_some(plan.versions, 'version')} and {decimal(plan.size_bytes)}"
    _say(f"A purge of {plan.prefix} deletes:")
    _say(
        f"    {_some(len(plan.adapters), 'adapter')} with {size}: {' '.join(plan.adapters) or '-'}"
    )
    _say(f"    {_some(len(plan.keys), 'key')}: {' '.join(plan.keys) or '-'}")
    _say(f"    {_some(plan.events, 'event')}, and the usage of {_some(plan.requests, 'request')}")
    for names, warning in (
        (plan.shared, "Other tenants lose the shared {}."),
        (plan.declared, "A flag or a watched folder has given {}; remove it there, or it returns."),
        (plan.derived, "The weights in the merges or pairs {} stay, unless you remove those."),
    ):
        if names:
            _say(f"Warning: {warning.format(', '.join(names))}", "yellow")


def _show_purge(done: PurgeReport) -> None:
    tokens = sum(row.prompt_tokens + row.completion_tokens for row in done.usage)
    usage = f"{_some(sum(row.requests for row in done.usage), 'request')} and {tokens} tokens"
    where = f"Its usage, {usage}, is in {done.usage_path}." if done.usage else "It had no usage."
    _say(f"Purged {done.prefix}. {where}")
    if done.silent_hosts:
        _say(
            f"Warning: a replica on {quote_some(set(done.silent_hosts))} has died or stalled. It "
            "drops its copies when it returns. The file lacks any usage that it had not written.",
            "yellow",
        )
    for cause in done.unfinished:
        remedy = "later, purge it again without --usage"
        _say(f"Some of its bytes may be left, since {cause}; {remedy}.", "red")


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
