"""Whether this engine will apply a LoRA in full.

vLLM skips a tensor whose module it does not know and pads one that is too small, both silently.
"""

from collections.abc import Mapping

from adapter_commons.errors import AdapterError, MisfitError, quote, quote_some
from adapter_commons.identity.checkpoint import LinearShape
from lora_bridge.config import MERGE_REMEDY

# The values that vLLM takes for --max-lora-rank.
_SLOT_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
LARGEST_RANK = _SLOT_RANKS[-1]
# Latent attention decodes from a copy of this layer's base weight, which no LoRA reaches in 0.32.
# A hybrid model keeps its convolution's weight in a linear layer that it never calls.
BYPASSED_LAYERS = (".kv_b_proj", ".conv", "conv1d")


def check_largest_rank(rank: int) -> None:
    if rank > LARGEST_RANK:
        raise AdapterError(f"its rank {rank} is over vLLM's {LARGEST_RANK}; {MERGE_REMEDY}")


def slot_rank_for(rank: int) -> int:
    """The smallest --max-lora-rank that holds `rank`."""
    check_largest_rank(rank)
    return next(slot_rank for slot_rank in _SLOT_RANKS if slot_rank >= rank)


def check_modules(wanted: Mapping[str, LinearShape], offered: Mapping[str, LinearShape]) -> None:
    """`offered` has those modules of `wanted` that the engine adapts."""
    if missing := wanted.keys() - offered.keys():
        raise AdapterError(
            f"this engine adapts no module named {quote_some(missing)}; check that it was trained "
            f"on this base model and that --lora-target-modules allows them, or {MERGE_REMEDY}"
        )
    check_shapes(wanted, offered)


def check_shapes(wanted: Mapping[str, LinearShape], known: Mapping[str, LinearShape]) -> None:
    for module, shape in wanted.items():
        if (actual := known.get(module, shape)) != shape:
            raise MisfitError(
                f"it was made for a {quote(module)} of shape {shape} but the base model's is "
                f"{actual}; serve it on the model that it was trained for"
            )
