"""Shows the result of `compare` to a person."""

from adapter_commons.errors import quote
from adapter_server.client.evidence_tables import show_comparison, value_of
from adapter_server.compare.result import Outcome, Result
from adapter_server.terminal import console, new_table, say

_ROWS_SHOWN = 5


def show_result(result: Result) -> None:
    first, *others = result.outcomes
    for other in others:
        if other.comparison:
            show_comparison(other.subject.versions, other.comparison)
            _show_worst_rows(first, other)
    losses = [
        (each.subject.versions, each.eval_loss(result.batch_size)) for each in result.outcomes
    ]
    if known := [f"{loss:.4f} for {model}" for model, loss in losses if loss is not None]:
        say(f"In a trainer's batches of {result.batch_size}, the loss is {' and '.join(known)}.")
    for outcome in result.outcomes:
        _show_reasons(f"{outcome.subject.versions} has refused", outcome.refusals)
    _show_reasons("Left out", result.skipped)
    for note in result.notes:
        say(note, "yellow")


def _show_worst_rows(first: Outcome, other: Outcome) -> None:
    if not (rows := other.comparison.worst_rows[:_ROWS_SHOWN] if other.comparison else ()):
        return
    say("The rows that got worse most:")
    table = new_table("line", rows[0].measure, first.subject.versions, other.subject.versions)
    for row in rows:
        change = " to ".join(value_of(row.measure, each) for each in (row.incumbent, row.value))
        answers = (each.observations[row.line].answer for each in (first, other))
        table.add_row(str(row.line), change, *("" if a is None else quote(a) for a in answers))
    console.print(table)


def _show_reasons(start: str, reasons: dict[int, str]) -> None:
    for line, reason in sorted(reasons.items())[:_ROWS_SHOWN]:
        say(f"{start} line {line}: {''.join(filter(str.isprintable, reason))[:400]}", "yellow")
    if len(reasons) > _ROWS_SHOWN:
        say(f"{start} {len(reasons) - _ROWS_SHOWN} more, which --json lists.", "yellow")
