"""Corrects base layers that vLLM computes otherwise than Transformers."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.messages import SCALES_BY_LAYER
from adapter_server.bridge.worker.mamba import match_mamba_2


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
        if type(layer).__name__ == "MambaMixer2":
            match_mamba_2(layer, text)
