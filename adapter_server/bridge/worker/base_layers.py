"""Corrects base layers that vLLM reads or computes otherwise than Transformers."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.messages import SCALES_BY_LAYER
from adapter_server.bridge.worker.cpu.selective_scan import supply_selective_scan
from adapter_server.bridge.worker.mamba import match_mamba_2

_ROTARY_STEP = 16


def reading_new_names(config: Any) -> AbstractContextManager[None]:
    """Load the model within it. `config` is the `ModelConfig`."""

    def load_renamed(load: Any, model: Any, weights: Any) -> Any:
        tower = re.compile(r"vision_tower\.(?!vision_model\.)")
        return load(model, ((tower.sub("vision_tower.vision_model.", k), w) for k, w in weights))

    if (model := get_model_cls(config)).__name__ != "Gemma3ForConditionalGeneration":
        return nullcontext()
    return patches.GEMMA_3_WEIGHTS.during(model, load_renamed)


def flatten_rotary_inputs() -> None:
    """For a CPU, before the model is built. The kernel takes one row for each token."""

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


def too_few_positions(model: torch.nn.Module, context: int) -> str | None:
    """With some `rope_scaling`, vLLM admits longer requests than its own table of angles covers."""
    for layer in model.modules():
        angles = getattr(getattr(layer, "rotary_emb", None), "cos_sin_cache", None)
        is_language = isinstance(getattr(layer, "attn", None), Attention)
        if is_language and angles is not None and len(angles) < context:
            return (
                f"vLLM has rotary angles for {len(angles)} of this model's positions, so a longer "
                f"request would end the engine; restart with --max-model-len {len(angles)}"
            )
    return None


def match_transformers(model: torch.nn.Module, config: Any) -> None:
    """`config` is the `ModelConfig`."""
    text = config.hf_text_config
    for name, layer in model.named_modules():
        if type(layer).__name__ == "GPT2Attention":
            depth = extract_layer_index(name) + 1 if getattr(text, SCALES_BY_LAYER, False) else 1
            scale = layer.attn.impl.scale if text.scale_attn_weights else 1.0
            patches.SCALE_ATTENTION.set(layer.attn.impl, scale / depth)
        if type(layer).__name__ == "BloomMLP":
            patches.BLOOM_GELU.set(layer, torch.nn.GELU(approximate="tanh"))
        if (
            type(layer).__name__ == "MambaMixer"
            and current_platform.is_cpu()
            and patches.SCAN_TOKEN.applies
        ):
            supply_selective_scan(layer)
        if type(layer).__name__ == "MambaMixer2":
            match_mamba_2(layer, text)
        if type(router := getattr(layer, "router", None)).__name__ == "CPURouter":
            _route_as_one_group(router)


def _route_as_one_group(router: Any) -> None:
    """Without groups of experts, a CPU's router drops its bias, and fails on sigmoid scores."""
    has_bias = router.e_score_correction_bias is not None and router.scoring_func == "softmax"
    is_plain = not (router.use_grouped_topk or router.custom_routing_function)
    if is_plain and (has_bias or router.scoring_func == "sigmoid"):
        patches.GROUP_EXPERTS.set(router, value=True)
        router.num_expert_group = router.topk_group = 1
