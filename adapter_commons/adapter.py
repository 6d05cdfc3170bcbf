"""An adapter's identity, apart from any name that it is served under."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    SOFT_PROMPT = "soft_prompt"
    PREFIX = "prefix"
    LORA = "lora"
    PAIR = "pair"

    @property
    def label(self) -> str:
        return "LoRA" if self is Kind.LORA else self.value.replace("_", " ")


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
    has_chat_template: bool = False
    # The versions that a merge or a pair was made from, for people.
    made_from: str | None = None
    # A pair has no files but those of its parts.
    parts: tuple["Adapter", ...] = ()

    @property
    def stored(self) -> tuple["Adapter", ...]:
        """The adapters in the store that this one needs."""
        return self.parts or (self,)


@dataclass(frozen=True, slots=True)
class Selection:
    """The adapters that a request's `model` stands for."""

    # A soft prompt or a prefix.
    prompt: Adapter | None = None
    lora: Adapter | None = None

    @classmethod
    def of(cls, adapters: Iterable[Adapter]) -> "Selection | None":
        """None if two of them want the same place."""
        stored = [part for adapter in adapters for part in adapter.stored]
        by_place = {part.kind is Kind.LORA: part for part in stored}
        return (
            cls(by_place.get(False), by_place.get(True)) if len(by_place) == len(stored) else None
        )

    @property
    def adapters(self) -> list[Adapter]:
        return [adapter for adapter in (self.prompt, self.lora) if adapter]

    @property
    def virtual_tokens(self) -> int:
        return self.prompt.virtual_tokens if self.prompt else 0

    def as_pair(self, made_from: str) -> Adapter:
        assert self.lora and self.prompt
        parts = (self.lora, self.prompt)
        return Adapter(
            digest=hashlib.sha256("+".join(part.digest for part in parts).encode()).hexdigest(),
            kind=Kind.PAIR,
            peft_type="+".join(part.peft_type for part in parts),
            size_bytes=sum(part.size_bytes for part in parts),
            virtual_tokens=self.prompt.virtual_tokens,
            rank=self.lora.rank,
            warnings=tuple(dict.fromkeys(self.lora.warnings + self.prompt.warnings)),
            has_chat_template=any(part.has_chat_template for part in parts),
            made_from=made_from,
            parts=parts,
        )


def describe_size(rank: int | None, virtual_tokens: int | None) -> str:
    sizes = (f"rank {rank}" if rank else "", f"{virtual_tokens} tokens" if virtual_tokens else "")
    return ", ".join(filter(None, sizes))
