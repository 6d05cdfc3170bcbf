"""An adapter that has passed its checks, in the one form that workers load."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from adapter_commons.adapter import Kind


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
