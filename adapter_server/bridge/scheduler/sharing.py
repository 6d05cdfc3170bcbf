"""Lets two sorts of request share more of the prefix cache than vLLM would."""

from typing import Any

from vllm.v1.core import block_pool, kv_cache_utils

from adapter_server.bridge.contract import scheduler as patches
from adapter_server.bridge.messages import lora_start_in
from adapter_server.bridge.scored_rows import first_scored_row

# What keeps a scored prompt from reading any cache, and the values that set and lift the ban.
BAN, BANNED, LIFTED = (
    (patches.CACHE_BAN, True, False)
    if patches.CACHE_BAN.applies
    else (patches.CACHE_LIMIT, 0, None)
)


def share_blocks_before_invocations() -> None:
    """An activated LoRA's blocks are the base model's until the one that holds its start."""

    def keys_of_block(plain: Any, request: Any, first: int, end: int, media: int) -> Any:
        keys, media = plain(request, first, end, media)
        if not (request.lora_request and (start := lora_start_in(request.sampling_params))):
            return keys, media
        if end <= start:
            return tuple(key for key in keys if key[0] != "lora") or None, media
        # A longer prompt with these tokens may have a later invocation, and so other values here.
        return (*keys, ("lora_start", start)), media

    # The second names the blocks in vLLM's events.
    for module in (kv_cache_utils, block_pool):
        patches.BLOCK_KEYS.around(module)(keys_of_block)


def read_cache_up_to_scores(cache: Any) -> None:
    """A scored prompt stays banned from all other caches. `cache` is the `KVCacheManager`."""

    @patches.CACHED_BLOCKS.around(cache)
    def cached_blocks(look_up: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not (first := first_scored_row(request.sampling_params)):
            return look_up(request, *args, **kwargs)

        def find_within(find: Any, hashes: Any, most: int, *rest: Any, **more: Any) -> Any:
            return find(hashes, min(most, first), *rest, **more)

        banned = BAN.set(request, LIFTED)
        try:
            with patches.LONGEST_HIT.during(cache.coordinator, find_within):
                return look_up(request, *args, **kwargs)
        finally:
            BAN.set(request, banned)


def keep_ends_of_shared_contexts(cache: Any, block_size: int) -> None:
    """A sliding window or a Mamba layer keeps its state only where others are known to go on."""

    @patches.CACHED_BLOCKS.around(cache)
    def cached_blocks(look_up: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        blocks, hit, junction, *rest = look_up(request, *args, **kwargs)
        ends = (find(request.sampling_params) for find in (first_scored_row, lora_start_in))
        end = min(filter(None, ends), default=0) // block_size * block_size
        return blocks, hit, end if end > hit else junction, *rest


def drop_unasked_scores(scores: dict[str, Any], requests: dict[str, Any]) -> None:
    """The runners return rows for the tokens that they computed, or even for all."""
    for request_id, rows in scores.items():
        request = requests.get(request_id)
        if rows and request and (first := first_scored_row(request.sampling_params)):
            count = request.num_prompt_tokens - 1 - first
            scores[request_id] = type(rows)(*(field[-count:] for field in rows[:3]))
