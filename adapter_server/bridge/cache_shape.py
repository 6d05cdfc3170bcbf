"""Facts about the model's layers that readers and workers must agree on.

Each function takes vLLM's `ModelConfig`.
"""

from typing import Any

from adapter_commons.identity.base_model import CacheShape


def cache_shape(config: Any) -> CacheShape:
    layers = config.get_total_num_hidden_layers() - shared_layers(config)
    return CacheShape(layers, config.get_total_num_kv_heads(), config.get_head_size())


def shared_layers(config: Any) -> int:
    return getattr(config.hf_text_config, "num_kv_shared_layers", None) or 0


def has_layer_embeddings(config: Any) -> bool:
    return bool(getattr(config.hf_text_config, "hidden_size_per_layer_input", None))
