"""Lets the tokens of one image see each other on a CPU, as Gemma 3 and 4 were trained to.

vLLM's CPU attention only looks backwards, and says nothing of it. So an image's rows go through
its kernel a second time, as a sequence of their own that may look ahead.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention

from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.worker.cpu.attention import scheduled


class ImageAttention:
    def __init__(self, model: torch.nn.Module) -> None:
        # By request, the first and the last position of each image.
        self._images: dict[str, list[tuple[int, int]]] = {}
        # For each image of the step: its request, its rows, and the request's length up to its end.
        self._planned: list[tuple[int, slice, int]] = []
        # In Gemma 4, they look ahead only in the layers that have a window.
        is_everywhere = not getattr(model, "mm_prefix_clamp_sliding_window", False)
        for layer in model.modules():
            if isinstance(layer, Attention) and (is_everywhere or layer.sliding_window):
                patches.RECORD.around(layer.impl)(self._attend)

    def track(self, output: Any) -> None:
        """As `StepReader.track`."""
        self._planned = []
        for request_id in output.finished_req_ids:
            self._images.pop(request_id, None)
        for request in output.scheduled_new_reqs:
            seen = (f for f in request.mm_features or () if f.modality in ("image", "video"))
            if spans := [span for f in seen for span in f.mm_position.extract_embeds_range()]:
                self._images[request.req_id] = spans

    def plan(self, request_ids: Sequence[str], computed: Sequence[int], starts: Any) -> None:
        """The scheduler ends no step inside an image."""
        for at, request_id in enumerate(request_ids if self._images else ()):
            shift = int(starts[at] - computed[at])
            for first, last in self._images.get(request_id, ()):
                rows = slice(max(first + shift, starts[at]), min(last + 1 + shift, starts[at + 1]))
                if rows.start < rows.stop:
                    self._planned.append((at, rows, int(rows.stop) - shift))

    def _attend(
        self,
        attend: Any,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,
        batch: Any,
        *,
        output: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        attend(layer, query, key, value, cache, batch, output=output, **options)
        for at, rows, length in self._planned if batch else ():
            ahead = scheduled(layer, query.dtype, [0, len(query[rows])], [length], causal=False)
            alone = replace(batch, block_table=batch.block_table[at : at + 1], **ahead)
            attend(layer, query[rows], key, value, cache, alone, output=output[rows])
        return output
