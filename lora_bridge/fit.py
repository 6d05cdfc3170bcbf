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
SPLIT_BATCH_LAYERS = (".x_proj", ".dt_proj")
_WHY_BYPASSED = {
    **dict.fromkeys(SPLIT_BATCH_LAYERS, "vLLM runs that layer on parts of a batch, out of order"),
    ".kv_b_proj": "latent attention decodes from a copy of that layer's base weight",
    **dict.fromkeys(
        (".conv", "conv1d"), "vLLM hands a convolution's weight straight to its kernel"
    ),
}
BYPASSED_LAYERS = tuple(_WHY_BYPASSED)


def check_largest_rank(rank: int) -> None:
    if rank > LARGEST_RANK:
        raise AdapterError(f"its rank {rank} is over vLLM's {LARGEST_RANK}; {MERGE_REMEDY}")


def slot_rank_for(rank: int) -> int:
    """The smallest --max-lora-rank that holds `rank`."""
    check_largest_rank(rank)
    return next(slot_rank for slot_rank in _SLOT_RANKS if slot_rank >= rank)


def check_modules(wanted: Mapping[str, LinearShape], offered: Mapping[str, LinearShape]) -> None:
    """`offered` has those modules of `wanted` that the engine adapts."""
    missing = wanted.keys() - offered.keys()
    for end, reason in _WHY_BYPASSED.items():
        if bypassed := [module for module in missing if module.endswith(end)]:
            raise AdapterError(
                f"a LoRA on {quote_some(bypassed)} would not be applied, since {reason}; train it "
                f"with exclude_modules=[{end.lstrip('.')!r}], or {MERGE_REMEDY}"
            )
    if missing and all(wanted[module].experts for module in missing):
        raise AdapterError(
            f"this engine's kernels take no LoRA on the experts {quote_some(missing)}; train it "
            f"without target_parameters, or {MERGE_REMEDY}"
        )
    if missing:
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
