"""Leaves out what a LoRA has for the vision tower of a multimodal model.

Names such as `q_proj` and `all-linear` match the tower too. Training on text never reaches those
factors, so their B stays zero.
"""

from dataclasses import replace

import torch

from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import Checkpoint

# A tensor and no key of the config, so that an older release refuses the stored files.
_MARK = "base_model.model.served_text_only"
_WARNING = (
    "it has trained the vision tower or its projector, which cannot be applied here, so it is "
    "served for text alone"
)


def take_tower(tensors: dict[str, torch.Tensor], base: Checkpoint) -> bool:
    """Removes the tower's tensors, and says whether they would change it."""
    keys = [key for key in tensors if key == _MARK or base.is_in_tower(key)]
    tower = {key: tensors.pop(key) for key in keys}

    def is_idle(key: str) -> bool:
        b = tower.get(key.replace(".lora_A.", ".lora_B.")) if ".lora_" in key else None
        return b is not None and not b.any()

    return not all(map(is_idle, tower))


def for_text_only(lora: CanonicalAdapter) -> CanonicalAdapter:
    marked = replace(lora, tensors=lora.tensors | {_MARK: torch.ones(1)}, is_text_only=True)
    return marked.with_warnings(_WARNING)
