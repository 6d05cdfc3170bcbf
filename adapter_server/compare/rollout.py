"""`adapter-server rollout`. The server keeps its state, so that a second run goes on."""

import json
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

from pydantic import ValidationError

from adapter_commons.catalog.comparisons import MIN_ROWS, Verdict
from adapter_commons.catalog.plans import Plan, Stage
from adapter_commons.errors import (
    ConflictError,
    RefusalError,
    RequestError,
    StaleError,
    first_complaint,
    quote,
)
from adapter_server.client.api import UnreachableError
from adapter_server.client.client import Client
from adapter_server.client.commands import (
    add_managing_flags,
    client_for,
    named_version,
    telling_refusals_apart,
)
from adapter_server.client.evidence_tables import rollout_state, show_figures
from adapter_server.compare.commands import (
    WORSE_EXIT,
    add_data_flags,
    compare,
    margin,
)
from adapter_server.compare.files import read_file
from adapter_server.compare.result import Result
from adapter_server.compare.tables import show_result
from adapter_server.replies import AdapterInfo
from adapter_server.startup.flags import count, duration, positive
from adapter_server.terminal import error_console, say

_POLL_SECONDS = 1
# It sits out a restart or a failover of this length.
_OUTAGE_SECONDS = 120
_REPORT_SECONDS = 60


def add_rollout_command(commands: Any) -> None:
    """`commands` is what `add_subparsers` returned."""
    does = "give a version the traffic step by step, and take it back if the version is worse"
    parser: ArgumentParser = commands.add_parser("rollout", help=does, description=does)
    add = parser.add_argument
    add("name", metavar="NAME")
    add("version", nargs="?", metavar="N", help="the version, unless NAME is NAME@N")
    add("--steps", type=_steps, metavar="A,B,C", help="its shares; 100 promotes it (5,25,100)")
    add("--hold", type=duration, dest="hold_seconds", metavar="TIME", help="at each share (10m)")
    add(
        "--max-wait",
        type=duration,
        dest="max_wait_seconds",
        metavar="TIME",
        help="for evidence after a hold, before the traffic goes back (1h)",
    )
    add("--min-requests", type=positive, metavar="N", help="of each version in a step (30)")
    add("--min-feedback", type=count, metavar="N", help="scores for each version in a step (0)")
    add("--max-latency-increase", type=margin, metavar="X", help="0.1 allows a tenth more (0.1)")
    add(
        "--allow-no-evidence",
        action="store_true",
        default=None,
        help="go on after each hold, unless the version is shown to be worse",
    )
    add("--again", action="store_true", help="although its last rollout was turned back")
    add("--stop", action="store_true", help="stop the name's rollout, and give the traffic back")
    add_data_flags(parser, required=False)
    add_managing_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: Namespace) -> None:
    api, compared = client_for(args), None
    with telling_refusals_apart():
        if args.stop:
            name, _, pin = args.name.partition("@")
            return _report(_stopped(api, name, pin or args.version), None, args)
        name, number = named_version("rollout", args)
        adapter = api.get_adapter(name)
        if adapter.version == number:
            return _report(adapter, None, args, f"{name}@{number} is current already.")
        last = (
            adapter.rollout if adapter.rollout and adapter.rollout.plan.version == number else None
        )
        if last and last.state in (Stage.WORSE, Stage.STOPPED) and not args.again:
            _report(adapter, None, args, f"{rollout_state(adapter)} To start anew, give --again.")
            sys.exit(WORSE_EXIT)
        plan = _plan(args, number, last.plan if last and last.is_running else None)
        if args.data and not (last and last.is_running and _has_passed(adapter, number, args)):
            compared = _compared(api, adapter, plan, args)
            # The comparison is the evidence for a promotion without a canary.
            plan = (
                plan.model_copy(update={"allow_no_evidence": True})
                if plan.steps[0] == 100
                else plan
            )
        adapter = _followed(api, _started(api, adapter, plan))
    _report(adapter, compared, args)
    if not (adapter.rollout and adapter.rollout.state is Stage.FINISHED):
        sys.exit(WORSE_EXIT)


def _plan(args: Namespace, number: int, running: Plan | None) -> Plan:
    """A flag that is left out stays as it is in the rollout that is running."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    fields = {name: given[name] for name in Plan.model_fields.keys() & given}
    try:
        return Plan.model_validate(dict(running or ()) | fields | {"version": number})
    except ValidationError as error:
        raise RequestError(f"{first_complaint(error)}; correct that flag") from error


def _stopped(api: Client, name: str, version: str | None) -> AdapterInfo:
    rollout = api.get_adapter(name).rollout
    if rollout and version not in (None, str(rollout.plan.version)):
        raise ConflictError(
            f"the rollout of {quote(name)} is of version {rollout.plan.version}; name that one"
        )
    return api.stop_rollout(name, rollout.id if rollout else None)


def _has_passed(adapter: AdapterInfo, number: int, args: Namespace) -> bool:
    """Whether the version has been compared with the current one on this very file."""
    found = next(version.comparison for version in adapter.versions if version.version == number)
    if not found or found.verdict not in (Verdict.BETTER, Verdict.TIE):
        return False
    now = (f"{adapter.name}@{adapter.version}", read_file(args.data.expanduser()).sha256)
    return (found.against, found.data_sha256) == now


def _compared(api: Client, adapter: AdapterInfo, plan: Plan, args: Namespace) -> Result:
    if not adapter.version:
        raise ConflictError(f"{quote(adapter.name)} has no current version; promote one first")
    result = compare([f"{adapter.name}@{at}" for at in (adapter.version, plan.version)], args)
    if not args.json:
        show_result(result)
    if result.verdict is Verdict.WORSE:
        if (last := adapter.rollout) and last.is_running and last.plan.version == plan.version:
            _report(api.stop_rollout(adapter.name, last.id), result, args)
        else:
            _report(adapter, result, args, "The rollout has not started.")
        sys.exit(WORSE_EXIT)
    if result.verdict is Verdict.TOO_FEW_ROWS and not plan.allow_no_evidence:
        raise RequestError(
            f"there are too few rows to decide, and nothing was changed; give at least "
            f"{MIN_ROWS}, or --allow-no-evidence"
        )
    return result


def _started(api: Client, seen: AdapterInfo, plan: Plan) -> AdapterInfo:
    """A label or a staged version that came during the comparison does not matter."""
    now = api.get_adapter(seen.name)
    if (now.version, now.traffic, now.rollout) != (seen.version, seen.traffic, seen.rollout):
        raise StaleError(f"someone has changed {quote(seen.name)} meanwhile; run this again")
    return api.start_rollout(seen.name, **dict(plan), if_match=now.etag)


def _followed(api: Client, adapter: AdapterInfo) -> AdapterInfo:
    step, due = None, 0.0
    try:
        while (rollout := adapter.rollout) and rollout.is_running:
            if rollout.step != step or time.monotonic() > due:
                step, due = rollout.step, time.monotonic() + _REPORT_SECONDS
                error_console.print(rollout_state(adapter), soft_wrap=True)
            time.sleep(_POLL_SECONDS)
            adapter = _patiently(partial(api.advance_rollout, adapter.name, rollout.id))
    except (KeyboardInterrupt, UnreachableError):
        error_console.print(
            "The rollout stays at its share, and the server still guards it. Run this command "
            f"again to go on, or end it with: adapter-server rollout {adapter.name} --stop",
            soft_wrap=True,
        )
        raise
    return adapter


def _patiently(call: Callable[[], AdapterInfo]) -> AdapterInfo:
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return call()
        except (UnreachableError, RefusalError) as error:
            status = getattr(error, "status", HTTPStatus.SERVICE_UNAVAILABLE)
            is_passing = status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS)
            if not is_passing or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _report(
    adapter: AdapterInfo, compared: Result | None, args: Namespace, words: str = ""
) -> None:
    message = words or rollout_state(adapter)
    if args.json:
        found = {"message": message, "comparison": compared and compared.as_json()}
        print(json.dumps(found | {"adapter": adapter.model_dump(mode="json")}, indent=2))
        return
    if not words:
        show_figures(adapter)
    say(message)


def _steps(text: str) -> list[float]:
    try:
        return [float(part.strip().removesuffix("%")) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(
            f"{quote(text)} is not a list of shares, such as 5,25,100"
        ) from None
