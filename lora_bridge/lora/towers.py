"""Leaves out what a LoRA has for the vision tower of a multimodal model.

Names such as `q_proj` and `all-linear` match the tower too. Training on text never reaches those
factors, so their B stays zero.
"""

from contextlib import suppress
from dataclasses import replace

import torch

from adapter_commons.errors import AdapterError
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import Checkpoint, bare
from lora_bridge.saved import is_copy

# Files that were stored before catalog revision 011 have this tensor in place of the config's key.
# Their digest is their name, so no migration can rewrite them.
_FORMER_MARK = "base_model.model.served_text_only"
_WARNING = (
    "it has trained the vision tower or its projector, which cannot be applied here, so it is "
    "served for text alone"
)


def take_tower(tensors: dict[str, torch.Tensor], base: Checkpoint) -> bool:
    """Removes the tower's tensors, and says whether they would change it."""
    keys = [key for key in tensors if key == _FORMER_MARK or base.is_in_tower(key)]
    tower = {key: tensors.pop(key) for key in keys}

    def is_idle(key: str) -> bool:
        module, _, name = key.partition(".lora_")
        if name.startswith("magnitude_vector"):
            return _has_own_lengths(tower[key], module, base)
        if key.endswith(".ia3_l"):
            return bool((tower[key] == 1).all())
        b = tower.get(key.replace(".lora_A.", ".lora_B.")) if name else None
        return b is not None and not b.any()

    return not all(map(is_idle, tower))


def _has_own_lengths(magnitude: torch.Tensor, module: str, base: Checkpoint) -> bool:
    """DoRA starts with the lengths of the weight's rows, in the precision of the training."""
    # Transformers 4 had one more module around a tower.
    names = (bare(module), bare(module).replace(".vision_model.", "."))
    with suppress(AdapterError, StopIteration):
        lengths = base.weight(next(m for m in base.modules if bare(m) in names)).norm(dim=1)
        is_close = lengths.shape == magnitude.shape and lengths.allclose(magnitude, rtol=1e-5)
        return is_close or is_copy(magnitude, lengths)
    return False


def for_text_only(lora: CanonicalAdapter) -> CanonicalAdapter:
    """The key in its config gives it another digest than the same LoRA without a tower has."""
    config = {**lora.config, "adapter_server_text_only": True}
    return replace(lora, config=config, is_text_only=True).with_warnings(_WARNING)
