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

from adapter_commons.identity.adapter import Kind
from adapter_server.bridge.messages import stamps_in
from adapter_server.bridge.scheduler.sharing import BAN, LIFTED
from prompt_adapter.prefix.writer import PrefixLoad, place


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
        self._bans: list[tuple[Any, Any]] = []

    def get_num_new_matched_tokens(self, request: Any, cached_tokens: int) -> tuple[int, bool]:
        prefix = stamps_in(request.sampling_params).get(Kind.PREFIX)
        if prefix is None or cached_tokens >= prefix.virtual_tokens:
            return 0, False
        self._lift_cache_ban(request)
        return prefix.virtual_tokens - cached_tokens, False

    def update_state_after_alloc(self, request: Any, blocks: Any, new_tokens: int) -> None:
        prefix = stamps_in(request.sampling_params).get(Kind.PREFIX)
        if prefix is None or not new_tokens:
            return
        placements = [
            place(
                prefix.virtual_tokens - new_tokens,
                prefix.virtual_tokens,
                [None if block.is_null else block.block_id for block in group_blocks],
                # 0.32 keeps it on the group's spec, and 0.35 on the group.
                getattr(group, "kv_cache_spec", group).block_size,
            )
            for group, group_blocks in zip(self.groups, blocks.blocks, strict=True)
        ]
        self._loads.append(PrefixLoad(prefix.digest, placements))

    def build_connector_meta(self, scheduler_output: Any) -> PrefixLoads:
        """The scheduler calls it at the end of each round."""
        while self._bans:
            BAN.set(*self._bans.pop())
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

        It has already passed the local cache by now. The ban returns before it looks again, so
        every token that is to be scored is still computed.
        """
        self._bans.append((request, BAN.set(request, LIFTED)))
