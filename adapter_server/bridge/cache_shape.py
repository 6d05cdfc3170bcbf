"""What the model keeps of each token. Readers and workers must agree on it."""

from typing import Any

from adapter_commons.identity.base_model import CacheShape


def cache_shape(config: Any) -> CacheShape:
    """`config` is vLLM's `ModelConfig`."""
    layers, heads = config.get_total_num_hidden_layers(), config.get_total_num_kv_heads()
    return CacheShape(layers, heads, config.get_head_size())
