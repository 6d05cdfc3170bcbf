"""Shows a person what a version is judged by: its comparison, its split's figures, its rollout."""

from collections.abc import Callable

from adapter_commons.catalog.comparisons import MEASURES, MIN_ROWS, Comparison, Difference, Verdict
from adapter_commons.catalog.plans import Stage
from adapter_server.replies import AdapterInfo, Scores, VersionFigures
from adapter_server.terminal import console, new_table, say

_VERDICTS = {
    Verdict.WORSE: ("{new} is worse than {old}.", "red"),
    Verdict.BETTER: ("{new} is better than {old}.", "green"),
    Verdict.TIE: (
        "These rows do not show {new} to be better than {old}, or worse than allowed.",
        "",
    ),
    Verdict.TOO_FEW_ROWS: (
        f"There are too few rows to decide between {{new}} and {{old}}; give at least {MIN_ROWS}.",
        "yellow",
    ),
}
_ENDS = {
    Stage.FINISHED: "has finished",
    Stage.OVERTAKEN: "has ended",
}
_FIGURES: dict[str, Callable[[VersionFigures], str]] = {
    "requests": lambda f: str(f.requests),
    "callers' mistakes": lambda f: _share(f.mistakes, f.requests),
    "failures": lambda f: _share(f.failures, f.requests - f.mistakes),
    "unfinished": lambda f: _share(f.unfinished, f.requests - f.mistakes - f.failures),
    "hit the length limit": lambda f: "" if f.cut_off_rate is None else f"{f.cut_off_rate:.1%}",
    "first token, ms": lambda f: "" if f.first_token_ms is None else f"{f.first_token_ms:.1f}",
    "per token, ms": lambda f: "" if f.per_token_ms is None else f"{f.per_token_ms:.1f}",
    "feedback": lambda f: scores(f.feedback),
}


def show_comparison(model: str, found: Comparison) -> None:
    interval = f"{100 * found.confidence:.3g}% interval"
    table = new_table("", found.against, model, "change", interval, "")
    for each in found.differences:
        both = (value_of(each.measure, value) for value in (each.incumbent, each.value))
        mark = each.verdict if each.verdict in (Verdict.WORSE, Verdict.BETTER) else ""
        title = MEASURES[each.measure].title
        title += f" ({each.rows} rows)" * (each.rows != found.rows)
        table.add_row(title, *both, *_change(each), mark)
    console.print(f"{found.rows} rows of {found.data}:", table, sep="\n")
    sentence, style = _VERDICTS[found.verdict]
    say(sentence.format(new=model, old=found.against), style)


def show_figures(adapter: AdapterInfo) -> None:
    if not (found := {v.version: v.figures for v in adapter.versions if v.figures}):
        return
    table = new_table("", *(f"version {number}" for number in found))
    for title, shown in _FIGURES.items():
        table.add_row(title, *map(shown, found.values()))
    window = "Since the shares were set" if adapter.traffic else "In the last split"
    console.print(f"{window}, on all replicas:", table, sep="\n")


def rollout_state(adapter: AdapterInfo) -> str:
    if not (rollout := adapter.rollout):
        return ""
    start = f"The rollout of {adapter.name}@{rollout.plan.version}"
    if rollout.is_running:
        step = f"step {rollout.step + 1} of {len(rollout.plan.steps)}"
        waits = f", and waits for {adapter.waiting_for}" if adapter.waiting_for else ""
        return f"{start} is at {rollout.share:g}%, {step}{waits}."
    end = _ENDS.get(rollout.state, f"has given all traffic back to version {rollout.incumbent}")
    return f"{start} {end}: {rollout.reason}."


def scores(found: Scores | None) -> str:
    return f"{found.mean:.3g} from {found.count}" if found and found.count else ""


def value_of(measure: str, value: float, sign: str = "") -> str:
    if MEASURES[measure].is_rate:
        return f"{value:{sign}.1%}"
    return f"{value:{sign}.1f}" if measure == "length" else f"{value:{sign}.4f}"


def _change(found: Difference) -> tuple[str, str]:
    if found.measure == "agreement":
        return "", ""
    ends = (value_of(found.measure, end, "+") for end in found.interval or ())
    return value_of(found.measure, found.value - found.incumbent, "+"), " to ".join(ends)


def _share(count: int, whole: int) -> str:
    return f"{count} ({count / whole:.1%})" if count else "0"
