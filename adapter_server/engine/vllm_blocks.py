"""Has the engine clear each block of the KV cache before a request gets it.

Attention gives a block's unwritten tail the weight 0, and 0 times an earlier request's NaN is NaN.
"""

from typing import Any

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig


def clear_new_blocks() -> None:
    """The scheduler and the workers must both call it, before the cache is set up."""
    # It is a property in vLLM 0.32, and a field that gets assigned in 0.35.
    KVCacheConfig.needs_kv_cache_zeroing = property(lambda _: True, lambda *_: None)


def clear_every_layer(runner: Any) -> None:
    """For the V1 runner on a CPU, which leaves out the layers with a sliding window."""

    def zero_block_ids(block_ids: list[int]) -> None:
        layers = runner.compilation_config.static_forward_context
        caches = {
            cache.data_ptr(): cache
            for group in runner.kv_cache_config.kv_cache_groups
            for name in group.layer_names
            if isinstance(cache := getattr(layers.get(name), "kv_cache", None), torch.Tensor)
        }
        for cache in caches.values():
            for block in block_ids:
                cache[block].zero_()

    runner._zero_block_ids = zero_block_ids
