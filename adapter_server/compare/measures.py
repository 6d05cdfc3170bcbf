"""What is measured of a model on one row."""

from dataclasses import dataclass, field


@dataclass
class Observation:
    # A sum, and what it is a sum over: a loss's tokens, and otherwise 1.
    values: dict[str, tuple[float, int]] = field(default_factory=dict)
    # A generated text, a label, or the best document.
    answer: str | None = None
    # Why the model has not answered.
    refusal: str | None = None
    # Whether `--max-length` or the context has cut it.
    is_cut: bool = False

    @property
    def has_accuracy(self) -> bool:
        return bool(self.values.keys() & {"accuracy", "preference_accuracy"})

    def note(self, **values: float) -> None:
        self.values |= {name: (float(value), 1) for name, value in values.items()}


@dataclass(frozen=True)
class Settings:
    # The most tokens of a row that are scored.
    max_length: int
    # None lets each row's answer decide, and 0 generates nothing.
    max_new_tokens: int | None
    assistant_only: bool
    candidates: int | None
