"""Corrects base layers that vLLM reads or computes otherwise than Transformers."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.utils import get_model_cls

from adapter_server.bridge.contract import worker as patches


def reading_new_names(config: Any) -> AbstractContextManager[None]:
    """Load the model within it. `config` is the `ModelConfig`."""

    def load_renamed(load: Any, model: Any, weights: Any) -> Any:
        tower = re.compile(r"vision_tower\.(?!vision_model\.)")
        return load(model, ((tower.sub("vision_tower.vision_model.", k), w) for k, w in weights))

    if (model := get_model_cls(config)).__name__ != "Gemma3ForConditionalGeneration":
        return nullcontext()
    return patches.GEMMA_3_WEIGHTS.during(model, load_renamed)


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


def match_transformers(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__ == "BloomMLP":
            patches.BLOOM_GELU.set(layer, torch.nn.GELU(approximate="tanh"))
