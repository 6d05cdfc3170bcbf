"""An adapter's identity, apart from any name that it is served under."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from adapter_commons.errors import AdapterError
from adapter_commons.identity.classes import Classes
from adapter_commons.identity.encoding import Framing, Pooling
from adapter_commons.identity.invocation import start_in

# The fingerprint of base weights that could not be measured.
UNKNOWN = "unknown"


class Kind(StrEnum):
    SOFT_PROMPT = "soft_prompt"
    PREFIX = "prefix"
    LORA = "lora"
    EMBEDDING = "embedding"
    TOKEN_ROWS = "token_rows"
    # The head of a classifier, and the whole of an adapter that has one.
    CLASSIFIER = "classifier"
    # The pooling of an embedder, and the whole of an adapter that has one.
    EMBEDDER = "embedder"
    PAIR = "pair"
    # Only ever a part of another adapter. No worker holds it.
    TOKENIZER = "tokenizer"

    @property
    def label(self) -> str:
        special = {Kind.LORA: "LoRA", Kind.EMBEDDING: "embedding table"}
        special[Kind.TOKEN_ROWS] = "set of token rows"
        return special.get(self, self.value.replace("_", " "))


@dataclass(frozen=True, slots=True)
class Basis:
    """The base weights that the server had when an adapter was added."""

    # Their fingerprint.
    weights: str
    # Whether its reader used them, as for DoRA's scales, so that it is wrong on any others.
    is_derived: bool
    # A hash of the files that a derived adapter was read from, if they were a folder.
    source: str | None = None


# The kinds whose readers have ever used base weights.
_DERIVABLE = (Kind.LORA, Kind.EMBEDDING, Kind.TOKEN_ROWS)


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
    # A pair, or what was saved with a table or a tokenizer, has no files but those of its parts.
    parts: tuple["Adapter", ...] = ()
    # How many token ids it has, or 0 for as many as the base model.
    vocabulary: int = 0
    # Whether it brings rows for the output head.
    has_head: bool = False
    # Whether it scales or shifts layers, as DoRA does.
    is_scaled: bool = False
    # Its highest rank on a layer of experts.
    expert_rank: int = 0
    # Whether it changes the vision tower or its connector, so that its images are its own.
    has_tower: bool = False
    # Whether it has trained a tower that is left out, so that it must not see images.
    is_text_only: bool = False
    # An activated LoRA acts from the last occurrence of these tokens in a prompt on.
    invocation: tuple[int, ...] = ()
    classes: Classes | None = None
    pooling: Pooling | None = None
    # An embedder has one, and so has a classifier that sentence-transformers saved.
    framing: Framing | None = None
    # Only `stored` adapters have one, and only if their release recorded it.
    basis: Basis | None = None

    def basis_or(self, weights: str) -> Basis:
        """Without a record, nothing tells a converted PiSSA from a plain LoRA."""
        return self.basis or Basis(weights, self.kind in _DERIVABLE)

    @property
    def stored(self) -> tuple["Adapter", ...]:
        """The adapters in the store that this one needs."""
        return self.parts or (self,)

    @property
    def has_tokenizer(self) -> bool:
        return any(part.kind is Kind.TOKENIZER for part in self.parts)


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
    # Those that were saved with them. Only one can be used, so a lease refuses more.
    tokenizers: tuple[Adapter, ...] = ()
    # The first position that the LoRA acts on. Only `for_prompt` gives another than 0.
    lora_start: int = 0

    @classmethod
    def of(cls, adapters: Iterable[Adapter]) -> "Selection | None":
        """None if two of `adapters` change the model, or if two have virtual tokens."""
        weights, prompts = [], []
        tokenizers: dict[str, Adapter] = {}
        for adapter in adapters:
            held = [part for part in adapter.stored if part.kind is not Kind.TOKENIZER]
            tokenizers |= {part.digest: part for part in adapter.stored if part not in held}
            prompts += [part for part in held if part.virtual_tokens]
            if own := tuple(part for part in held if not part.virtual_tokens):
                weights.append(own)
        if len(weights) > 1 or len(prompts) > 1:
            return None
        prompt = prompts[0] if prompts else None
        return cls(weights[0] if weights else (), prompt, tuple(tokenizers.values()))

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        """Those that the workers hold."""
        return (self.prompt, *self.weights) if self.prompt else self.weights

    @property
    def virtual_tokens(self) -> int:
        return self.prompt.virtual_tokens if self.prompt else 0

    @property
    def vocabulary(self) -> int:
        return max((part.vocabulary for part in self.weights), default=0)

    @property
    def has_chat_template(self) -> bool:
        return any(adapter.has_chat_template for adapter in self.adapters)

    @property
    def classes(self) -> Classes | None:
        """None unless it is a classifier."""
        return next((part.classes for part in self.weights if part.classes), None)

    @property
    def pooling(self) -> Pooling | None:
        """None unless it is an embedder."""
        return next((part.pooling for part in self.weights if part.pooling), None)

    @property
    def framing(self) -> Framing | None:
        return next((part.framing for part in self.weights if part.framing), None)

    @property
    def invocation(self) -> tuple[int, ...]:
        """Empty unless it has an activated LoRA."""
        return next((part.invocation for part in self.weights if part.invocation), ())

    def for_prompt(self, tokens: Sequence[int]) -> "Selection":
        """An activated LoRA gets its start, or is left out if the prompt does not invoke it."""
        if not self.invocation:
            return self
        if (start := start_in(tokens, self.invocation)) is not None:
            return replace(self, lora_start=start)
        return replace(self, weights=tuple(part for part in self.weights if not part.invocation))

    @property
    def generates(self) -> bool:
        return not (self.classes or self.pooling)

    def check_one_tokenizer(self) -> None:
        if self.tokenizers[1:]:
            raise AdapterError(
                "the adapters have different tokenizers or generation settings; add them with the "
                "same files, or one of them without its own"
            )

    def check_pair(self) -> None:
        if self.prompt and self.invocation:
            raise AdapterError(
                "PEFT cannot put an activated LoRA behind a soft prompt or a prefix; use one of "
                "the two alone"
            )

    def as_one(self, made_from: str | None = None) -> Adapter:
        held = (*self.weights, self.prompt) if self.prompt else self.weights
        parts = (*held, *self.tokenizers)
        is_pair = self.prompt and self.weights and self.generates
        return Adapter(
            digest=hashlib.sha256("+".join(part.digest for part in parts).encode()).hexdigest(),
            kind=Kind.PAIR if is_pair else kind_of(p.kind for p in held),
            peft_type="+".join(dict.fromkeys(part.peft_type for part in held)),
            size_bytes=sum(part.size_bytes for part in parts),
            virtual_tokens=self.virtual_tokens,
            rank=max(part.rank for part in parts),
            warnings=tuple(dict.fromkeys(text for part in parts for text in part.warnings)),
            has_chat_template=self.has_chat_template,
            made_from=made_from,
            parts=parts,
            vocabulary=self.vocabulary,
            has_head=any(part.has_head for part in parts),
            is_scaled=any(part.is_scaled for part in parts),
            expert_rank=max(part.expert_rank for part in parts),
            has_tower=any(part.has_tower for part in parts),
            is_text_only=any(part.is_text_only for part in parts),
            invocation=self.invocation,
            classes=self.classes,
            pooling=self.pooling,
            framing=self.framing,
        )


def as_one(parts: Sequence[Adapter]) -> Adapter:
    """The one adapter that stands for parts which were saved together."""
    selection = Selection.of([replace(parts[0], parts=tuple(parts))])
    assert selection
    return selection.as_one(parts[0].made_from) if parts[1:] else parts[0]


def kind_of(parts: Iterable[Kind]) -> Kind:
    """What to call parts that were saved together."""
    kinds, naming = list(parts), (Kind.CLASSIFIER, Kind.EMBEDDER, Kind.EMBEDDING)
    return next((kind for kind in naming if kind in kinds), kinds[0])


def versions_in(made_from: str | None) -> list[str]:
    """Each as `name@N`."""
    return re.findall(r"[^\s+]+@\d+", made_from or "")


def describe_size(rank: int | None, virtual_tokens: int | None) -> str:
    sizes = (f"rank {rank}" if rank else "", f"{virtual_tokens} tokens" if virtual_tokens else "")
    return ", ".join(filter(None, sizes))
