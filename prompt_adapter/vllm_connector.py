"""The KV connector that serves prefixes. vLLM makes one for its scheduler and one in each worker.

The scheduler's reports a prefix's tokens as computed, and plans where they go. The worker's has
them written before the step's forward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from prompt_adapter.placeholders import PREFIX_KEY, VirtualTokens
from prompt_adapter.prefix_writer import PrefixLoad, place

# The attribute of a request by which 0.32, then 0.35, keeps a scored prompt from reading any
# cache, and the value that lifts the ban.
_CACHE_BANS = {"skip_reading_prefix_cache": False, "prefix_cache_hit_limit": None}


@dataclass
class PrefixLoads(KVConnectorMetadata):
    loads: list[PrefixLoad]


class PrefixConnector(KVConnectorBase_V1, SupportsHMA):
    # The worker sets it before the first request.
    write: Callable[[PrefixLoad], None]
    requires_kv_delivery = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.groups = kv_cache_config.kv_cache_groups
        self._loads: list[PrefixLoad] = []
        self._lifted_bans: list[tuple[Any, str, Any]] = []

    def get_num_new_matched_tokens(self, request: Any, cached_tokens: int) -> tuple[int, bool]:
        prefix = VirtualTokens.of(request.sampling_params, PREFIX_KEY)
        if prefix is None or cached_tokens >= prefix.length:
            return 0, False
        self._lift_cache_ban(request)
        return prefix.length - cached_tokens, False

    def update_state_after_alloc(self, request: Any, blocks: Any, new_tokens: int) -> None:
        prefix = VirtualTokens.of(request.sampling_params, PREFIX_KEY)
        if prefix is None or not new_tokens:
            return
        placements = [
            place(
                prefix.length - new_tokens,
                prefix.length,
                [None if block.is_null else block.block_id for block in group_blocks],
                # 0.32 keeps it on the group's spec, and 0.35 on the group.
                getattr(group, "kv_cache_spec", group).block_size,
            )
            for group, group_blocks in zip(self.groups, blocks.blocks, strict=True)
        ]
        self._loads.append(PrefixLoad(prefix.digest, placements))

    def build_connector_meta(self, scheduler_output: Any) -> PrefixLoads:
        """The scheduler calls it at the end of each round."""
        while self._lifted_bans:
            setattr(*self._lifted_bans.pop())
        loads, self._loads = self._loads, []
        return PrefixLoads(loads)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return False, None

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        for load in self._get_connector_metadata().loads:
            self.write(load)

    def wait_for_layer_load(self, *_: Any, **__: Any) -> None:
        """The writes are queued on the model's own stream, and nothing is saved."""

    save_kv_layer = wait_for_save = wait_for_layer_load

    def _lift_cache_ban(self, request: Any) -> None:
        """Under the ban vLLM would compute the placeholders as text, and cache them as the prefix.

        It has already skipped the local cache by now. The ban returns before it looks again, so
        every real token is still computed and scored.
        """
        for name in _CACHE_BANS.keys() & vars(request).keys():
            self._lifted_bans.append((request, name, getattr(request, name)))
            setattr(request, name, _CACHE_BANS[name])
