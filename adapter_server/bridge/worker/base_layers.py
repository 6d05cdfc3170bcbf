"""Corrects base layers that vLLM computes otherwise than Transformers, in the worker process."""

import torch

from adapter_server.bridge.contract import worker as patches


def match_transformers(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__ == "BloomMLP":
            patches.BLOOM_GELU.set(layer, torch.nn.GELU(approximate="tanh"))
