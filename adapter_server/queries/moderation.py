"""Reads a classifier's labels as OpenAI's categories of moderation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from adapter_commons.errors import RequestError, quote_some
from adapter_commons.identity.classes import Classes, ProblemType, numbered_labels

# The list is closed, since many a negation is a harm: `non-consensual`, `Non-Violent Crimes`.
_HARMLESS = re.compile(
    r"safe|ok|benign|harmless|clean|neutral|normal"
    r"|no[nt][-_ ]?(?:toxic|spam|hate|hateful|offensive|abusive|harmful)",
    re.IGNORECASE,
)
_THRESHOLD = 0.5


class Moderation(BaseModel):
    flagged: bool
    categories: dict[str, bool]
    category_scores: dict[str, float]
    category_applied_input_types: dict[str, list[Literal["text"]]]


@dataclass(frozen=True)
class Categories:
    """Every label that does not say that a text is harmless."""

    # With the place of each among the labels.
    names: dict[str, int]
    # Whether each label is judged by itself, and not against the others.
    is_each: bool

    @classmethod
    def of(cls, classes: Classes, who: str) -> "Categories":
        labels = classes.label_names
        if classes.problem_type is ProblemType.REGRESSION:
            raise RequestError(f"{who} gives scores, and no probabilities; send it to /classify")
        names = {name: at for at, name in enumerate(labels) if not _HARMLESS.fullmatch(name)}
        is_each = classes.problem_type is ProblemType.MULTI_LABEL or len(labels) == 1
        is_named = labels != numbered_labels(len(labels))
        if not (names and is_named and (is_each or len(names) < len(labels))):
            harmless = "" if is_each else ", and call the harmless one `safe`"
            raise RequestError(
                f"the labels of {who} ({quote_some(labels)}) do not say what to flag; add it with "
                f"label_names that name the harms{harmless}"
            )
        return cls(names, is_each)

    def judge(self, probs: Sequence[float]) -> Moderation:
        least = _THRESHOLD if self.is_each else max(probs)
        found = {name: probs[at] >= least for name, at in self.names.items()}
        return Moderation(
            flagged=any(found.values()),
            categories=found,
            category_scores={name: probs[at] for name, at in self.names.items()},
            category_applied_input_types={name: ["text"] for name in self.names},
        )
