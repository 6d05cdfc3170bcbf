"""`backup`, `restore`, `check-store` and `move-store`."""

import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from adapter_commons.errors import quote_some
from adapter_commons.upkeep.backup_file import save_backup
from adapter_commons.upkeep.reports import Backup, BackupInfo, Mending, Restoration, StoreCheck
from adapter_server.client.commands import add_managing_flags, client_for, report
from adapter_server.client.tables import moment
from adapter_server.client.upkeep import check_can_open_stores
from adapter_server.startup.flags import add_catalog_flag, bucket_url, store_place
from adapter_server.terminal import console, counted, new_table, say, tracking

# Opening a store needs Unix and takes a while to import, so each command imports that itself.
if TYPE_CHECKING:
    from adapter_commons.store.folder import StoreFolder


def add_upkeep_commands(commands: Any) -> None:
    def command(name: str, does: str, run: Callable[[Namespace], None]) -> ArgumentParser:
        parser: ArgumentParser = commands.add_parser(name, help=does, description=does)
        parser.set_defaults(run=partial(_run_tidily, run))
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


def _run_tidily(run: Callable[[Namespace], None], args: Namespace) -> None:
    """SIGTERM must not leave tenants' weights behind in a partial file or a temporary folder."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run(args)


def _add_store_flags(parser: ArgumentParser, does: str, *, required: bool = False) -> None:
    parser.add_argument(
        "--store", type=store_place, required=required, metavar="DIR|URL", help=does
    )
    add_catalog_flag(parser)


def _opened(args: Namespace) -> AbstractContextManager["StoreFolder"]:
    check_can_open_stores()
    from adapter_commons.upkeep.opening import open_anywhere

    return open_anywhere(args.store or "", args.catalog)


def _backup(args: Namespace) -> None:
    if args.store or args.catalog:
        with _opened(args) as folder:
            from adapter_commons.upkeep.backing_up import backup_chunks

            backup = save_backup(backup_chunks(folder), args.path)
    else:
        backup = client_for(args).backup(args.path)
    report(args, backup, _show_backup, backup.lacking)


def _show_backup(backup: Backup) -> None:
    say(f"Saved {_contents(backup)} in {backup.path} ({decimal(backup.size_bytes)}).")
    _show_lacking(backup)


def _contents(info: BackupInfo) -> str:
    return f"{counted(info.adapters, 'adapter')} with {counted(info.versions, 'version')}"


def _show_lacking(info: BackupInfo) -> None:
    if info.lacking:
        say(
            f"The backup lacks the files of {quote_some(info.lacking)}, which were missing or "
            "damaged in its store; `adapter-server check-store` says how to mend them.",
            "red",
        )


def _restore(args: Namespace) -> None:
    check_can_open_stores()
    from adapter_commons.upkeep.restoring import mend, restore

    if args.mend:
        mending = mend(args.path, args.store, args.catalog, tracking("Checking"))
        report(args, mending, _show_mending, mending.unmended)
    else:
        done = restore(args.path, args.store, args.catalog, tracking("Copying"))
        report(args, done, _show_restoration, done.lacking)


def _show_restoration(done: Restoration) -> None:
    say(f"Restored {_contents(done)} for {done.base_model}, as of {moment(done.created_at)}.")
    say(f"New versions start at {done.next_version}, so that no number is given out twice.")
    if done.keys:
        say("These keys work again. Revoke or rotate those that you have replaced since then:")
        table = new_table("name", "prefix", "role", "secret")
        for key in done.keys:
            secret = f"the one before, until {moment(key.expires_at or 0)}" * bool(key.rotated_at)
            table.add_row(key.name, key.prefix, key.role, secret or "as at the backup")
        console.print(table)
    else:
        say("It brings back no scoped key.")
    say("Start its servers with today's admin key, or a secret that you have replaced works again.")
    _show_lacking(done)


def _show_mending(mending: Mending) -> None:
    say(f"Mended {quote_some(mending.mended)}." if mending.mended else "Nothing was mended.")
    if mending.unmended:
        say(f"This backup lacks the files of {quote_some(mending.unmended)}; try another.", "red")


def _check(args: Namespace) -> None:
    if args.store or args.catalog:
        with _opened(args) as folder:
            from adapter_commons.upkeep.checking import check_store

            found = check_store(folder, track=tracking("Checking"))
    else:
        found = client_for(args).check_store()
    report(args, found, _show_check, found.findings)


def _show_check(check: StoreCheck) -> None:
    for each in check.findings:
        needed = f", needed by {', '.join(each.versions)}" if each.versions else ""
        say(f"{each.kind}: {each.path!r}{needed}", "red")
        say(f"    {each.remedy}")
    faults = counted(len(check.findings), "fault") if check.findings else "no fault"
    say(f"Checked {counted(check.checked, 'stored adapter')}, and found {faults}.")


def _move(args: Namespace) -> None:
    check_can_open_stores()
    from adapter_commons.shared.move import move_store

    count = move_store(args.folder.expanduser(), args.store.url, args.catalog, tracking("Copying"))
    say(
        f"Copied {count} adapters to {args.store.url}. {args.folder} still has them; delete it "
        "once the replicas serve."
    )
