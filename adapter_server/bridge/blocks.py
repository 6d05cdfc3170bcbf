"""Has the engine clear each block of the KV cache before a request gets it."""

from vllm.v1.kv_cache_interface import KVCacheConfig

from adapter_server.bridge.contract import scheduler as patches


def clear_new_blocks() -> None:
    """The scheduler and the workers must both call it, before the cache is set up."""
    # It is a property in vLLM 0.32, and a field that gets assigned in 0.35.
    patches.CLEAR_BLOCKS.set(KVCacheConfig, property(lambda _: True, lambda *_: None))
