"""An adapter's identity, apart from any name that it is served under."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    SOFT_PROMPT = "soft_prompt"
    LORA = "lora"

    @property
    def label(self) -> str:
        return "LoRA" if self is Kind.LORA else "soft prompt"


@dataclass(frozen=True, slots=True)
class Adapter:
    """A checked adapter in the store. Equal digests mean equal answers."""

    digest: str
    kind: Kind
    peft_type: str
    size_bytes: int
    virtual_tokens: int = 0
    rank: int = 0
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Selection:
    """The adapters that a request's `model` stands for."""

    soft_prompt: Adapter | None = None
    lora: Adapter | None = None

    @property
    def adapters(self) -> list[Adapter]:
        return [adapter for adapter in (self.soft_prompt, self.lora) if adapter]

    @property
    def virtual_tokens(self) -> int:
        return self.soft_prompt.virtual_tokens if self.soft_prompt else 0
