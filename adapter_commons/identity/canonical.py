"""An adapter that has passed its checks, in the one form that workers load."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.classes import Classes
from adapter_commons.identity.encoding import Framing, Pooling
from adapter_commons.templates.chat_template import CONFIG_KEY


@dataclass(frozen=True)
class CanonicalAdapter:
    """`config` and `tensors` are all that decides the answers, and so all that is hashed.

    The readers accept them again. Where PEFT has such a form, they are a plain PEFT adapter.
    """

    kind: Kind
    peft_type: str
    config: Mapping[str, object]
    tensors: dict[str, torch.Tensor]
    virtual_tokens: int = 0
    rank: int = 0
    warnings: tuple[str, ...] = ()
    made_from: str | None = None
    # As in `Adapter`.
    vocabulary: int = 0
    has_head: bool = False
    is_scaled: bool = False
    expert_rank: int = 0
    has_tower: bool = False
    is_text_only: bool = False
    invocation: tuple[int, ...] = ()
    classes: Classes | None = None
    pooling: Pooling | None = None
    framing: Framing | None = None
    # A table, a head, a pooling or a tokenizer that was saved with it. Each is stored apart.
    beside: tuple["CanonicalAdapter", ...] = ()

    @property
    def stored(self) -> tuple["CanonicalAdapter", ...]:
        return (self, *self.beside)

    def with_parts(self, *parts: "CanonicalAdapter | None") -> "CanonicalAdapter":
        return replace(self, beside=(*self.beside, *filter(None, parts)))

    def with_warnings(self, *warnings: str) -> "CanonicalAdapter":
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings))))

    def without_tensors(self) -> "CanonicalAdapter":
        return replace(self, tensors={}, beside=tuple(p.without_tensors() for p in self.beside))

    def with_chat_templates(self, templates: Mapping[str, str]) -> "CanonicalAdapter":
        return replace(self, config={**self.config, CONFIG_KEY: templates}) if templates else self

    @property
    def chat_templates(self) -> Mapping[str, str]:
        return cast(Mapping[str, str], self.config.get(CONFIG_KEY, {}))
