"""An adapter that has passed its checks, in the one form that workers load."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.templates.chat_template import CONFIG_KEY


@dataclass(frozen=True)
class CanonicalAdapter:
    """`config` and `tensors` are all that decides the answers, and so all that is hashed.

    Together they are a plain PEFT adapter, which the readers accept again.
    """

    kind: Kind
    peft_type: str
    config: Mapping[str, object]
    tensors: dict[str, torch.Tensor]
    virtual_tokens: int = 0
    rank: int = 0
    warnings: tuple[str, ...] = ()
    made_from: str | None = None
    # An embedding table that was saved beside this LoRA. It is stored as an adapter of its own.
    table: "CanonicalAdapter | None" = None

    @property
    def stored(self) -> tuple["CanonicalAdapter", ...]:
        return (self, self.table) if self.table else (self,)

    def with_chat_templates(self, templates: Mapping[str, str]) -> "CanonicalAdapter":
        return replace(self, config={**self.config, CONFIG_KEY: templates}) if templates else self

    @property
    def chat_templates(self) -> Mapping[str, str]:
        return cast(Mapping[str, str], self.config.get(CONFIG_KEY, {}))
