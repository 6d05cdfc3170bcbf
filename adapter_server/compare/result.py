"""Turns the observations into the result that `--json` prints."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from adapter_commons.catalog.comparisons import MEASURES, Comparison, Verdict
from adapter_commons.errors import RequestError, quote
from adapter_server.client.api import Json
from adapter_server.compare import pairing
from adapter_server.compare.files import DataFile
from adapter_server.compare.measures import Settings
from adapter_server.compare.pairing import Margins, Observations
from adapter_server.compare.running import Subject

_LONGEST_NAME = 100


@dataclass(frozen=True)
class Outcome:
    """Of one model."""

    subject: Subject
    observations: Observations
    # None for the incumbent.
    comparison: Comparison | None

    def values(self, name: str) -> list[tuple[float, int]]:
        return [each.values[name] for each in self.observations.values() if name in each.values]

    @property
    def refusals(self) -> dict[int, str]:
        return {line: each.refusal for line, each in self.observations.items() if each.refusal}

    def eval_loss(self, batch_size: int) -> float | None:
        """Transformers' `Trainer` averages the tokens of each batch, and then the batches."""
        rows = self.values("loss")
        batches = [rows[at : at + batch_size] for at in range(0, len(rows), batch_size)]
        return fmean(list(map(pairing.mean, batches)), list(map(len, batches))) if rows else None


@dataclass(frozen=True)
class Result:
    data: str
    outcomes: list[Outcome]
    # Why a row counts for no model, by its line.
    skipped: dict[int, str]
    notes: list[str]
    batch_size: int

    @property
    def verdict(self) -> Verdict:
        verdicts = [each.comparison.verdict for each in self.outcomes if each.comparison]
        worst_first = (Verdict.WORSE, Verdict.TOO_FEW_ROWS, Verdict.TIE, Verdict.BETTER)
        return min(verdicts, key=worst_first.index)

    def as_json(self) -> Json:
        return {
            "data": self.data,
            "rows": len(self.outcomes[0].observations),
            "verdict": self.verdict,
            "models": list(map(self._described, self.outcomes)),
            "skipped": _listed(self.skipped),
            "notes": self.notes,
        }

    def _described(self, outcome: Outcome) -> Json:
        found: Json = {"model": outcome.subject.model, "versions": outcome.subject.versions}
        found |= {"loss": None, "eval_loss": outcome.eval_loss(self.batch_size)}
        found |= {name: pairing.mean(own) for name in MEASURES if (own := outcome.values(name))}
        compared = outcome.comparison and outcome.comparison.model_dump(mode="json")
        return found | {"refused": _listed(outcome.refusals), "comparison": compared}


def outcomes_of(
    subjects: Sequence[Subject], found: Sequence[Observations], file: DataFile, margins: Margins
) -> tuple[list[Outcome], dict[int, str]]:
    """Also gives the reason for each row that no model has answered."""
    unanswered = {
        line: first.refusal or "it is empty, or has no token to score within --max-length"
        for line, first in found[0].items()
        if not any(own[line].values for own in found)
    }
    rows = [row for own in found for row in own.values()]
    # Where a file has plain answers too, the loss is theirs alone, and so decides.
    if any("loss" in row.values and not row.has_accuracy for row in rows):
        for row in filter(lambda row: row.has_accuracy, rows):
            row.values.pop("loss", None)
    kept = [{line: own[line] for line in own if line not in unanswered} for own in found]
    if not any(each.values for each in kept[0].values()):
        line, first = next(iter(found[0].items()))
        cause = first.refusal or unanswered.get(line)
        raise RequestError(f"{quote(subjects[0].model)} has answered no row. Line {line}: {cause}")

    def compared(own: Observations) -> Comparison:
        differences, confidence = pairing.differences(kept[0], own, margins, len(found) - 1)
        return Comparison(
            against=subjects[0].versions[:300],
            data="".join(filter(str.isprintable, file.name))[:_LONGEST_NAME],
            data_sha256=file.sha256,
            rows=len(own),
            made_at=int(time.time()),
            confidence=confidence,
            verdict=pairing.overall([each.verdict for each in differences]),
            differences=tuple(differences),
            worst_rows=tuple(pairing.worst_rows(kept[0], own, differences)),
        )

    comparisons = [None, *map(compared, kept[1:])]
    return list(map(Outcome, subjects, kept, comparisons)), unanswered


def notes_on(outcomes: Sequence[Outcome], settings: Settings) -> list[str]:
    notes, first = [], outcomes[0]
    if cut := max(sum(row.is_cut for row in each.observations.values()) for each in outcomes):
        notes.append(
            f"{cut} of the rows are longer than {settings.max_length} tokens, and the loss leaves "
            "their ends out; --max-length and the context set that limit."
        )
    measured = (row.values.keys() for row in first.observations.values())
    if bare := sum(
        "length" in own and not own & {"loss", "preference_accuracy"} for own in measured
    ):
        notes.append(f"{bare} of the rows have no answer to score, and count for no loss.")
    for other in outcomes[1:]:
        losses = pairing.paired(first.observations, other.observations).get("loss", {})
        if any(theirs[1] != ours[1] for theirs, ours in losses.values()):
            notes.append(
                f"{other.subject.versions} has another tokenizer or chat template than "
                f"{first.subject.versions}, so their losses are over different tokens."
            )
    return notes


def _listed(reasons: dict[int, str]) -> list[Json]:
    return [{"line": line, "reason": reason} for line, reason in sorted(reasons.items())]
