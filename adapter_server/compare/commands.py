"""The flags of `compare`, and its steps."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from math import isfinite
from pathlib import Path
from typing import Any
from urllib.parse import quote as url_quote

from adapter_commons.catalog.comparisons import Verdict
from adapter_commons.errors import RefusalError, RequestError, quote
from adapter_server.client.api import Connection
from adapter_server.client.commands import (
    add_inference_key_flags,
    add_url_flag,
    telling_refusals_apart,
)
from adapter_server.client.sending import Sender, concurrency
from adapter_server.compare.examples import Example, example_of
from adapter_server.compare.files import DataFile, read_file
from adapter_server.compare.measures import Settings
from adapter_server.compare.pairing import Margins
from adapter_server.compare.result import Outcome, Result, notes_on, outcomes_of
from adapter_server.compare.running import Subject, fitted, observe
from adapter_server.compare.tables import show_result
from adapter_server.startup.flags import count, positive

WORSE_EXIT = 1
_LINES_NAMED = 10


def add_compare_command(commands: Any) -> None:
    """`commands` is what `add_subparsers` returned."""
    does = "tell whether models answer a file of examples better or worse than the first"
    parser: ArgumentParser = commands.add_parser("compare", help=does, description=does)
    parser.add_argument("incumbent", metavar="MODEL", help="the one to beat, such as support@1")
    parser.add_argument("others", nargs="+", metavar="MODEL")
    add_data_flags(parser, required=True)
    add_url_flag(parser)
    add_inference_key_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=_run)


def add_data_flags(parser: ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument_group("the comparison").add_argument
    add("--data", type=Path, required=required, metavar="FILE", help="JSON lines, JSON or CSV")
    add("--max-loss-increase", type=margin, metavar="X", help="what the loss may gain (0)")
    add(
        "--max-drop",
        type=margin,
        metavar="X",
        help="what a rate may lose; 0.02 is two points (a tenth of the loss's)",
    )
    add("--max-length", type=count, default=1024, metavar="N", help="as in TRL; 0 cuts none (1024)")
    add(
        "--max-new-tokens",
        type=count,
        metavar="N",
        help="of a generated answer; 0 generates none (twice the given answer's, and 32 more)",
    )
    add("--assistant-only", action="store_true", help="a chat's loss is on the assistant's turns")
    add("--eval-batch-size", type=positive, default=8, metavar="N", help="for `eval_loss` (8)")
    add("--candidates", type=positive, metavar="N", help="to rank for a query (100; rerankers 10)")
    add("--skip-bad-rows", action="store_true", help="go on without rows that cannot be read")
    add("--concurrency", type=concurrency, default=16, metavar="N", help="rows at a time (16)")


def margin(text: str) -> float:
    if not (isfinite(value := float(text)) and value >= 0):
        raise ArgumentTypeError(f"{quote(text)} is not a number from 0 up")
    return value


def compare(models: Sequence[str], args: Namespace) -> Result:
    file = read_file(args.data.expanduser())
    rows, skipped = _examples(file, may_skip=args.skip_bad_rows)
    server = Connection(args.url, args.key, "--key")
    subjects = [Subject.of(server, model) for model in models]
    given = Settings(args.max_length, args.max_new_tokens, args.assistant_only, args.candidates)
    settings, margins = fitted(given, subjects), Margins(args.max_loss_increase, args.max_drop)
    with Sender(server, args.concurrency) as sender:
        found = observe(sender, subjects, rows, settings)
    outcomes, unanswered = outcomes_of(subjects, found, file, margins)
    notes = notes_on(outcomes, settings) + [n for each in outcomes for n in _keep(server, each)]
    return Result(file.name, outcomes, skipped | unanswered, notes, args.eval_batch_size)


def _run(args: Namespace) -> None:
    with telling_refusals_apart():
        result = compare([args.incumbent, *args.others], args)
    if args.json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        show_result(result)
    if result.verdict is Verdict.WORSE:
        sys.exit(WORSE_EXIT)


def _examples(file: DataFile, *, may_skip: bool) -> tuple[dict[int, Example], dict[int, str]]:
    rows, bad = {}, {}
    for line, record in file.records:
        try:
            rows[line] = example_of(record)
        except RequestError as error:
            bad[line] = str(error)
    if bad and not (may_skip and rows):
        named = [f"\n  line {line}: {reason}" for line, reason in list(bad.items())[:_LINES_NAMED]]
        raise RequestError(
            f"{len(bad)} of the {len(file.records)} rows of {quote(file.name)} cannot be read; "
            f"correct them{', or give --skip-bad-rows' * bool(rows)}:{''.join(named)}"
        )
    if not rows:
        raise RequestError(f"{quote(file.name)} has no rows")
    return rows, bad


def _keep(server: Connection, outcome: Outcome) -> Iterator[str]:
    """Gives a note if the version cannot keep its comparison."""
    model = outcome.subject.card.get("versions")
    if outcome.comparison and model and not {"+", "*"} & set(model):
        try:
            body = outcome.comparison.model_dump(mode="json")
            server.call("PUT", f"/v1/comparisons/{url_quote(model)}", json=body)
        except RefusalError as error:
            yield f"The result is not kept with {model}: {error}."
