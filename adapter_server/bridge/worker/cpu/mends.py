"""Corrects the layers that vLLM runs wrongly on a CPU alone, whatever `--cpu-kernels` says."""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from adapter_server.bridge.contract import cpu as patches
from adapter_server.bridge.worker.cpu.selective_scan import supply_selective_scan

_ROTARY_STEP = 16


def flatten_rotary_inputs() -> None:
    """Call it before the model is built. The kernel takes one row for each token."""

    @patches.CPU_ROTARY.around(RotaryEmbedding)
    def rotate_rows(rotate: Any, layer: Any, positions: Any, query: Any, key: Any = None) -> Any:
        # The kernel's stores are aligned, so with another size it ends the process.
        if layer.rotary_dim % _ROTARY_STEP or layer.head_size % _ROTARY_STEP:
            return layer.forward_native(positions, query, key)
        if query.ndim == 2:
            return rotate(layer, positions, query, key)
        given = [each for each in (query, key) if each is not None]
        rows = [each.reshape(positions.numel(), -1).contiguous() for each in given]
        turned = [
            r.view(each.shape)
            for r, each in zip(rotate(layer, positions.flatten(), *rows), given, strict=False)
        ]
        return turned[0], None if key is None else turned[1]


def mend_layers(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__ == "MambaMixer" and patches.SCAN_TOKEN.applies:
            supply_selective_scan(layer)
        if type(layer).__name__ == "MambaMixer2" and patches.STATE_CACHE.applies:
            patches.STATE_CACHE.around(layer)(_without_checkpoints)
        if type(router := getattr(layer, "router", None)).__name__ == "CPURouter":
            _route_as_one_group(router)


def _route_as_one_group(router: Any) -> None:
    """Without groups of experts, a CPU's router drops its bias, and fails on sigmoid scores."""
    has_bias = router.e_score_correction_bias is not None and router.scoring_func == "softmax"
    is_plain = not (router.use_grouped_topk or router.custom_routing_function)
    if is_plain and (has_bias or router.scoring_func == "sigmoid"):
        patches.GROUP_EXPERTS.set(router, value=True)
        router.num_expert_group = router.topk_group = 1


def _without_checkpoints(describe: Any, config: Any) -> Any:
    """The scheduler then ends a step at each block whose state the prefix cache is to keep."""
    return replace(
        describe(config), num_prefill_checkpoint_blocks=0, prefill_checkpoint_alignment=None
    )
