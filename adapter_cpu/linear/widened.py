"""Multiplies 16-bit weights in float32 on an x86 CPU that has no instructions for 16 bits.

There torch takes one dot product at a time, which is several times slower on a batch.
"""

import platform

import torch
from torch.nn.functional import linear

# Below this, widening the weights costs more than it saves.
_MIN_TOKENS = 8
# Widened a block at a time, so that the copy stays in the processor's cache.
_BLOCK_VALUES = 2**20


def needs_widening(dtype: torch.dtype) -> bool:
    if platform.machine() != "x86_64" or dtype == torch.float32:
        return False
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def widened_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once, as torch's own is."""
    if x.numel() < _MIN_TOKENS * x.shape[-1]:
        return linear(x, weight, bias)
    wide, y = x.float(), x.new_empty(*x.shape[:-1], len(weight))
    step = max(_BLOCK_VALUES // weight.shape[1], 256)
    for first in range(0, len(weight), step):
        block = slice(first, first + step)
        block_bias = None if bias is None else bias[block].float()
        y[..., block] = linear(wide, weight[block].float(), block_bias)
    return y


# vLLM traces a model once, which would settle the choice above for batches of every size.
opaque_widened_linear = torch.library.custom_op(
    "adapter_server::widened_linear", widened_linear, mutates_args=()
)
opaque_widened_linear.register_fake(linear)
