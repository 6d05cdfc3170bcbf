"""Puts the grouped kernel in the place of vLLM's CPU one, in the worker process.

vLLM 0.32's kernel copies whole weight matrices per token, and gives a request without LoRA the
last slot's adapter, because its index -1 wraps around.
"""

from collections import defaultdict
from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from lora_bridge.cpu_kernel import Bucket, add_lora, group_tokens, used_rank


class GroupedPunicaWrapper(PunicaWrapperCPU):
    def __init__(self, max_tokens: int, max_requests: int) -> None:
        super().__init__(max_tokens, max_requests, "cpu")
        self._buckets: list[Bucket] = []
        # slot -> address of a layer's stacked A -> the rank that the slot's adapter uses there
        self._ranks: dict[int, dict[int, int]] = defaultdict(dict)

    def slot_refilled(self, slot: int) -> None:
        self._ranks[slot].clear()

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        self._buckets = group_tokens(self.token_lora_indices.tolist())

    def add_lora_linear(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: tuple[torch.Tensor, ...],
        lora_b_stacked: tuple[torch.Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
        **_: Any,
    ) -> None:
        assert scale == 1, "vLLM folds the scale into B"
        for bucket in self._buckets:
            start = 0
            for a, b, width in zip(lora_a_stacked, lora_b_stacked, output_slices, strict=True):
                if rank := max(self._rank(a, slot) for slot in bucket.slots):
                    columns = y[:, start : start + width]
                    add_lora(columns, x, a[:, 0, :rank], b[:, 0, :, :rank], bucket)
                start += width

    def _rank(self, a: torch.Tensor, slot: int) -> int:
        ranks, layer = self._ranks[slot], a.data_ptr()
        if layer not in ranks:
            ranks[layer] = used_rank(a[slot, 0])
        return ranks[layer]


def use_grouped_kernel(manager: Any) -> GroupedPunicaWrapper:
    """Rebind the layers of a `LoRAModelManager`. The result must hear of each refilled slot."""
    grouped = GroupedPunicaWrapper(manager.max_num_batched_tokens, manager.max_num_seqs)
    manager.punica_wrapper_mapping = dict.fromkeys(manager.punica_wrapper_mapping, grouped)
    for layer in manager.modules.values():
        layer.set_mapping(grouped)
    return grouped
