"""Measures a classifier, or a reward model. Its loss is the one that it would be trained on."""

from dataclasses import dataclass
from math import exp, isfinite, log, log1p
from statistics import fmean
from typing import Any

from adapter_commons.errors import RequestError, quote
from adapter_commons.identity.classes import ProblemType
from adapter_server.client.api import Json
from adapter_server.client.sending import Sender
from adapter_server.compare.examples import Labelled, Preferred, Text
from adapter_server.compare.language import ended
from adapter_server.compare.measures import Observation


@dataclass(frozen=True)
class Classifier:
    sender: Sender
    model: str
    card: Json

    @property
    def _names(self) -> list[str]:
        return list(self.card["classes"]["label_names"])

    def labelled(self, row: Labelled) -> Observation:
        problem, logits = self.card["classes"]["problem_type"], self._logits(row.input)
        found = Observation()
        if problem == ProblemType.REGRESSION:
            pairs = zip(logits, self._numbers(row.label), strict=True)
            found.note(loss=fmean((logit - wanted) ** 2 for logit, wanted in pairs))
        elif problem == ProblemType.MULTI_LABEL or len(logits) == 1:
            pairs = zip(logits, self._marks(row.label), strict=True)
            signed = [logit if is_marked else -logit for logit, is_marked in pairs]
            found.note(accuracy=min(signed) > 0, loss=fmean(map(_logistic_loss, signed)))
            found.answer = ", ".join(n for n, x in zip(self._names, logits, strict=True) if x > 0)
        else:
            wanted, top = self._index(row.label), max(logits)
            loss = top - logits[wanted] + log(sum(exp(logit - top) for logit in logits))
            found.note(accuracy=logits.index(top) == wanted, loss=loss)
            found.answer = self._names[logits.index(top)]
        return found

    def preferred(self, row: Preferred) -> Observation:
        def reward(text: Text) -> float:
            if isinstance(text, str):
                return self._logits({"input": ended(text, self.card)})[0]
            return self._logits({"messages": text, **row.options})[0]

        margin = reward(row.chosen) - reward(row.rejected)
        found = Observation(answer="chosen" if margin > 0 else "rejected")
        found.note(preference_accuracy=margin > 0, loss=_logistic_loss(margin))
        return found

    def _logits(self, given: Json) -> list[float]:
        return list(self.sender.call("/classify", model=self.model, **given)["data"][0]["logits"])

    def _index(self, label: Any) -> int:
        """A text is a label's name if it can be, and a number is a label's position."""
        names, text = self._names, str(label).strip()
        if isinstance(label, str) and text in names:
            return names.index(text)
        if (at := _number(label)) not in range(len(names)):
            raise RequestError(f"its label {quote(label)} is none of {quote(names)}")
        if text in names and names.index(text) != at:
            raise RequestError(f"its label {text} is both a name and a position; put it in quotes")
        return int(at or 0)

    def _marks(self, label: Any) -> list[bool]:
        """Whether each label applies."""
        given, count = label if isinstance(label, list) else [label], len(self._names)
        if len(given) == count and all(_number(each) in (0, 1) for each in given):
            return [bool(_number(each)) for each in given]
        marked = set(map(self._index, given))
        return [at in marked for at in range(count)]

    def _numbers(self, label: Any) -> list[float]:
        found = [_number(each) for each in (label if isinstance(label, list) else [label])]
        if None in found or len(found) != len(self._names):
            raise RequestError(f"its label {quote(label)} is not a number for each output")
        return [each or 0 for each in found]


def _number(given: Any) -> float | None:
    """A CSV file has only texts."""
    try:
        number = float({"true": 1, "false": 0}.get(str(given).strip().lower(), given))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if isfinite(number) and abs(number) < 1e30 else None


def _logistic_loss(logit: float) -> float:
    return max(-logit, 0) + log1p(exp(-abs(logit)))
