"""Corrects base layers that vLLM computes otherwise than Transformers, in the worker process."""

import torch


def match_transformers(model: torch.nn.Module) -> None:
    for layer in model.modules():
        # Bloom was trained with the tanh form of GELU, and vLLM 0.32 gives it the exact one.
        if type(layer).__name__ == "BloomMLP":
            layer.gelu_impl = torch.nn.GELU(approximate="tanh")
