"""An adapter's identity, apart from any name that it is served under."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum


class Kind(StrEnum):
    SOFT_PROMPT = "soft_prompt"
    PREFIX = "prefix"
    LORA = "lora"
    EMBEDDING = "embedding"
    PAIR = "pair"

    @property
    def label(self) -> str:
        special = {Kind.LORA: "LoRA", Kind.EMBEDDING: "embedding table"}
        return special.get(self, self.value.replace("_", " "))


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
    # A pair, or a table with a LoRA beside it, has no files but those of its parts.
    parts: tuple["Adapter", ...] = ()

    @property
    def stored(self) -> tuple["Adapter", ...]:
        """The adapters in the store that this one needs."""
        return self.parts or (self,)


@dataclass(frozen=True, slots=True)
class InlinePrompt(Adapter):
    """A soft prompt that came with a request. It is never stored."""

    # Safetensors.
    content: bytes = field(default=b"", repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Selection:
    """The adapters that a request's `model` stands for."""

    # What changes the model: a LoRA, an embedding table, or both if they were saved together.
    weights: tuple[Adapter, ...] = ()
    # What goes in front of the text as virtual tokens: a soft prompt or a prefix.
    prompt: Adapter | None = None

    @classmethod
    def of(cls, adapters: Iterable[Adapter]) -> "Selection | None":
        """None if two of `adapters` change the model, or if two have virtual tokens."""
        weights, prompts = [], []
        for adapter in adapters:
            prompts += [part for part in adapter.stored if part.virtual_tokens]
            if own := tuple(part for part in adapter.stored if not part.virtual_tokens):
                weights.append(own)
        if len(weights) > 1 or len(prompts) > 1:
            return None
        return cls(weights[0] if weights else (), *prompts)

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return (self.prompt, *self.weights) if self.prompt else self.weights

    @property
    def virtual_tokens(self) -> int:
        return self.prompt.virtual_tokens if self.prompt else 0

    @property
    def has_chat_template(self) -> bool:
        return any(adapter.has_chat_template for adapter in self.adapters)

    def as_one(self, made_from: str | None = None) -> Adapter:
        parts = (*self.weights, self.prompt) if self.prompt else self.weights
        return Adapter(
            digest=hashlib.sha256("+".join(part.digest for part in parts).encode()).hexdigest(),
            kind=Kind.PAIR if self.prompt else parts[-1].kind,
            peft_type="+".join(dict.fromkeys(part.peft_type for part in parts)),
            size_bytes=sum(part.size_bytes for part in parts),
            virtual_tokens=self.virtual_tokens,
            rank=max(part.rank for part in parts),
            warnings=tuple(dict.fromkeys(text for part in parts for text in part.warnings)),
            has_chat_template=self.has_chat_template,
            made_from=made_from,
            parts=parts,
        )


def describe_size(rank: int | None, virtual_tokens: int | None) -> str:
    sizes = (f"rank {rank}" if rank else "", f"{virtual_tokens} tokens" if virtual_tokens else "")
    return ", ".join(filter(None, sizes))
