"""Tells the compiled attention where a step's tokens and vLLM's KV cache lie."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backends import cpu_attn

from adapter_cpu.decoder.attention_loops import STEP
from adapter_cpu.decoder.stages import address
from adapter_cpu.native.tiles import PANEL
from adapter_server.bridge.contract import worker as patches

# vLLM's names for the layouts of the cache that the loops know.
_LAYOUTS = ("vec", "vec16")


class OwnAttention:
    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        """`layers` are vLLM's `Attention`s."""
        self._layers, self._dtype = layers, dtype
        self._is_plain = all(map(_is_plain, layers))
        self._record, self._caches = np.zeros(1, STEP), np.zeros(len(layers), np.int64)
        # For the stages that attend.
        self.step = torch.from_numpy(self._record.view(np.int64))

    def fits(self, tokens: int) -> bool:
        """Whether it can stand in for vLLM's attention in the step that is about to run."""
        first, steps = self._layers[0], get_forward_context().attn_metadata
        if not self._is_plain or patches.RECORD.is_on(first.impl):
            return False
        step, cache = steps[first.layer_name], first.kv_cache
        return (
            all(steps[layer.layer_name] is step for layer in self._layers)
            and (step.causal, step.num_actual_tokens, cache.dtype) == (True, tokens, self._dtype)
            and first.isa in _LAYOUTS
            and cache.shape[2] % PANEL == 0
        )

    def prepare(self, places: NDArray[np.int64]) -> None:
        """For the step that is about to run. The caller keeps `places`, which `STEP` describes."""
        first, context = self._layers[0], get_forward_context()
        step = context.attn_metadata[first.layer_name]
        slots = context.slot_mapping[first.layer_name]
        self.describe([layer.kv_cache for layer in self._layers], step, slots, places)

    def describe(
        self, caches: list[torch.Tensor], step: Any, slots: torch.Tensor, places: NDArray[np.int64]
    ) -> None:
        """`step` is a `CPUAttentionMetadata`."""
        impl, size, layout = self._layers[0].impl, self._dtype.itemsize, caches[0].stride()
        blocks, kv_heads, block, both = shape = caches[0].shape
        starts, lengths, tables = step.query_start_loc, step.seq_lens, step.block_table
        assert starts.dtype == lengths.dtype == tables.dtype == torch.int32
        assert all(cache.shape == shape and cache.stride() == layout for cache in caches)
        assert (kv_heads, both, *layout[2:]) == (impl.num_kv_heads, 2 * impl.head_size, both, 1)
        assert slots.dtype == torch.int64 and places.shape == (starts.numpy()[-1], 2)
        assert len(slots) >= len(places) and slots.numpy()[: len(places)].max() < blocks * block
        self._caches[:] = [cache.data_ptr() for cache in caches]
        self._record[0] = (
            *(len(starts) - 1, address(starts), address(lengths)),
            *(tables.data_ptr(), 4 * tables.stride(0), address(slots)),
            *(len(places), places.ctypes.data, self._caches.ctypes.data),
            *(size * layout[0], size * layout[1], kv_heads, impl.num_heads // kv_heads),
            *(block, impl.head_size, impl.scale),
        )


def scheduled(
    layer: Any, dtype: torch.dtype, starts: Sequence[int], lengths: Sequence[int], *, causal: bool
) -> dict[str, Any]:
    """The fields of a `CPUAttentionMetadata` for requests that vLLM's runner has not planned."""
    shared = {
        "query_start_loc": torch.tensor(starts, dtype=torch.int32),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32),
        "causal": causal,
    }
    impl = layer.impl
    schedule = cpu_attn.ops.cpu_attn_get_scheduler_metadata(
        num_reqs=len(lengths),
        num_heads=impl.num_heads,
        num_kv_heads=impl.num_kv_heads,
        head_dim=impl.head_size,
        dtype=dtype,
        sliding_window_size=impl.sliding_window,
        isa=layer.isa,
        enable_kv_split=False,
        kv_cache_dtype=impl.kv_cache_dtype,
        **shared,
    )
    return {"num_actual_tokens": starts[-1], "scheduler_metadata": schedule, **shared}


def _is_plain(layer: Any) -> bool:
    impl = layer.impl
    return (
        type(impl).__name__ == "CPUAttentionBackendImpl"
        and (impl.sliding_window, impl.logits_soft_cap, impl.head_size % PANEL) == (-1, 0, 0)
        and impl.alibi_slopes is impl.sinks is layer.kv_sharing_target_layer_name is None
    )
