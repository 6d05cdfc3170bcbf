"""The vectors of a scaled LoRA as they are stored, and the layers that can take them."""

import re
from enum import StrEnum

import torch

from adapter_commons.worker.holder import Tensors

# Their inputs may be scaled. vLLM fuses the other layers of an MLP, which then share an input.
SCALED_INPUTS = ("down_proj", "fc1", "fc2", "c_fc", "c_proj", "dense_h_to_4h", "dense_4h_to_h")
# Each of these has one row per token, and is called as a module in the models below. Others hand
# a norm's weight to a fused kernel.
NORMS = (
    *("norm", "final_layernorm", "input_layernorm", "post_attention_layernorm"),
    *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
NORM_MODELS = ("gemma", "gemma2", "llama", "mistral", "phi", "phi3", "qwen2", "qwen3")


class Role(StrEnum):
    """A linear layer gives `scale * (W + B A) (input_scale * x) + bias + shift`."""

    SCALE = "served_scale"
    INPUT_SCALE = "served_input_scale"
    # Also of a norm's bias.
    SHIFT = "served_shift"
    # Takes the place of a norm's own.
    WEIGHT = "served_weight"


ModuleVectors = dict[tuple[str, Role], torch.Tensor]
_KEY = re.compile(rf"base_model\.model\.(.+)\.({'|'.join(Role)})")


def keyed(vectors: ModuleVectors) -> dict[str, torch.Tensor]:
    return {f"base_model.model.{module}.{role}": v for (module, role), v in vectors.items()}


def vectors_in(tensors: Tensors) -> ModuleVectors:
    return {(m[1], Role(m[2])): tensors[m[0]] for m in map(_KEY.fullmatch, tensors) if m}
