"""What a LoRA cannot have on Gemma 3n and the small Gemma 4 models.

Each of their layers has an embedding of its own for every token, and their last layers use the keys
and values of earlier ones.
"""

import re

import torch

from adapter_commons.errors import AdapterError
from adapter_commons.identity.base_model import BaseModel
from lora_bridge.config import MERGE_REMEDY

_PER_LAYER = "embed_tokens_per_layer"
_KEYS_OR_VALUES = re.compile(r"\.layers\.(\d+)\.self_attn\.[kv]_proj\.")


def drop_unused_layers(tensors: dict[str, torch.Tensor], base: BaseModel) -> list[str]:
    """Older Transformers built `k_proj` and `v_proj` in every layer. Returns warnings."""
    if any(f".{_PER_LAYER}." in key for key in tensors):
        raise AdapterError(
            f"it changes {_PER_LAYER}, which is not served; train it without that module, or "
            f"{MERGE_REMEDY}"
        )
    unused = {
        key: tensors.pop(key)
        for key in list(tensors)
        if (found := _KEYS_OR_VALUES.search(key)) and not base.checkpoint.is_in_tower(key)
        if base.cache_shape.layers <= int(found[1]) < base.cache_shape.layers + base.shared_layers
    }
    if any(".lora_B." in key and values.any() for key, values in unused.items()):
        return [
            "it has trained k_proj or v_proj in layers that use the keys and values of earlier "
            "ones; those factors are ignored, as in PEFT"
        ]
    return []


def check_vocabulary(size: int, base: BaseModel) -> None:
    if base.has_layer_embeddings and size > base.vocabulary:
        raise AdapterError(
            f"it adds tokens, whose rows in {_PER_LAYER} PEFT would draw at random; train some of "
            "the model's unused tokens instead"
        )
