"""What a classifier's outputs mean."""

from dataclasses import dataclass
from enum import StrEnum


class ProblemType(StrEnum):
    """Named as in Transformers."""

    SINGLE_LABEL = "single_label_classification"
    MULTI_LABEL = "multi_label_classification"
    REGRESSION = "regression"


@dataclass(frozen=True, slots=True)
class Classes:
    label_names: tuple[str, ...]
    # None if whoever added it did not say.
    problem_type: ProblemType | None = None
    # Transformers scores the last token that is not this one.
    pad_token_id: int | None = None

    def __str__(self) -> str:
        count = len(self.label_names)
        return f"{count} label{'s' * (count != 1)}"


def numbered_labels(count: int) -> tuple[str, ...]:
    """Transformers' names for labels that nobody has named."""
    return tuple(f"LABEL_{at}" for at in range(count))
