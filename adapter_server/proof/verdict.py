"""What a proof found, in the form in which it is remembered."""

from enum import StrEnum

import msgspec


class Outcome(StrEnum):
    EXACT = "exact"
    # The engine answers otherwise than Transformers.
    WRONG = "wrong"
    # The engine does not start with the miniature.
    REFUSED = "refused"
    # Transformers gives nothing to compare with.
    INCOMPARABLE = "incomparable"


class Remedy(msgspec.Struct, frozen=True, omit_defaults=True):
    """How vLLM must be set up to answer as Transformers does."""

    # Keys of the config that vLLM would apply, and Transformers does not read.
    hidden_keys: tuple[str, ...] = ()
    # Whether vLLM runs Transformers' code for the layers, in the place of its own.
    uses_transformers: bool = False

    def __bool__(self) -> bool:
        return bool(self.hidden_keys or self.uses_transformers)

    def __str__(self) -> str:
        steps = [f"ignores {', '.join(self.hidden_keys)} in its config"] * bool(self.hidden_keys)
        return " and ".join(steps + ["runs Transformers' layers"] * self.uses_transformers)


class Verdict(msgspec.Struct, frozen=True, omit_defaults=True):
    outcome: Outcome
    # What went wrong. Beside a remedy, it is what went wrong without that.
    cause: str = ""
    remedy: Remedy = Remedy()
    # The largest gap of each kind that was compared, as a share of its limit.
    compared: dict[str, float] = {}
    # Why each of the other kinds is refused on this model.
    refused: dict[str, str] = {}
    # The kinds that were compared with Transformers alone, each with PEFT's error.
    without_peft: dict[str, str] = {}
    # Linear layers that take no LoRA, by the last part of their names.
    bypassed: tuple[str, ...] = ()
    # What the real model has and its miniature had not.
    left_out: tuple[str, ...] = ()
