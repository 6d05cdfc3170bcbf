"""`purge`."""

from argparse import Namespace
from typing import Any

from rich.filesize import decimal

from adapter_commons.catalog.reports import Belongings
from adapter_commons.errors import RequestError, quote_some
from adapter_server.client.commands import add_managing_flags, client_for, print_json, report
from adapter_server.client.upkeep import PurgeReport
from adapter_server.terminal import counted, say


def add_purge_command(commands: Any) -> None:
    does = "delete all that the server has of a tenant"
    purge = commands.add_parser("purge", help=does, description=does)
    purge.set_defaults(run=_purge)
    purge.add_argument("prefix", metavar="PREFIX", help="such as acme/")
    purge.add_argument("--yes", action="store_true", help="without it, only say what would go")
    does = "a new CSV file for the tenant's usage (usage-PREFIX-TIME.csv)"
    purge.add_argument("--usage", metavar="FILE", help=does)
    add_managing_flags(purge)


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
    report(args, done, _show_purge, done.unfinished)


def _show_plan(plan: Belongings) -> None:
    size = f"{counted(plan.versions, 'version')} and {decimal(plan.size_bytes)}"
    adapters, requests = counted(len(plan.adapters), "adapter"), counted(plan.requests, "request")
    say(f"A purge of {plan.prefix} deletes:")
    say(f"    {adapters} with {size}: {' '.join(plan.adapters) or '-'}")
    say(f"    {counted(len(plan.keys), 'key')}: {' '.join(plan.keys) or '-'}")
    say(f"    {counted(plan.events, 'event')}, and the usage of {requests}")
    for names, warning in (
        (plan.shared, "Other tenants lose the shared {}."),
        (plan.declared, "A flag or a watched folder has given {}; remove it there, or it returns."),
        (plan.derived, "The weights in the merges or pairs {} stay, unless you remove those."),
    ):
        if names:
            say(f"Warning: {warning.format(', '.join(names))}", "yellow")


def _show_purge(done: PurgeReport) -> None:
    tokens = sum(row.prompt_tokens + row.completion_tokens for row in done.usage)
    usage = f"{counted(sum(row.requests for row in done.usage), 'request')} and {tokens} tokens"
    where = f"Its usage, {usage}, is in {done.usage_path}." if done.usage else "It had no usage."
    say(f"Purged {done.prefix}. {where}")
    if done.silent_hosts:
        say(
            f"Warning: a replica on {quote_some(set(done.silent_hosts))} has died or stalled. It "
            "drops its copies when it returns. The file lacks any usage that it had not written.",
            "yellow",
        )
    for cause in done.unfinished:
        remedy = "later, purge it again without --usage"
        say(f"Some of its bytes may be left, since {cause}; {remedy}.", "red")
