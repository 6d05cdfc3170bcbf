"""Quicker forms of the base model's layers on a CPU, in the worker process."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.layernorm import RMSNorm

from adapter_cpu.linear.widened import (
    needs_widening,
    opaque_widened_linear,
    widened_linear,
)
from adapter_server.bridge.contract import worker as patches

_VECTOR_WIDTH = 16


def speed_up_layers(model: torch.nn.Module, config: Any) -> None:
    """`config` is the `VllmConfig`."""
    compiled, widen = config.compilation_config.mode, needs_widening(config.model_config.dtype)
    for layer in model.modules():
        # Where vLLM has a kernel of its own, it has taken the weight away.
        is_torchs = hasattr(layer, "cpu_linear") and not hasattr(layer, "panels")
        if widen and is_torchs and layer.get_parameter("weight").numel():
            patches.CPU_LINEAR.set(layer, opaque_widened_linear if compiled else widened_linear)
        if not compiled and type(layer) is RMSNorm and _is_plain(layer):
            patches.CPU_NORM.set(layer, partial(_fused_norm, layer))


def _is_plain(norm: Any) -> bool:
    """The kernel takes only whole vectors of the processor."""
    is_whole = norm.hidden_size % _VECTOR_WIDTH == 0
    return bool(is_whole and norm.has_weight and norm.variance_size_override is None)


def _fused_norm(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    fits = residual is not None and x.ndim == 2 and x.dtype == residual.dtype == norm.weight.dtype
    if not fits or residual is None or not (x.is_contiguous() and residual.is_contiguous()):
        return norm.forward_native(x, residual)
    torch.ops._C.fused_add_rms_norm(x, residual, norm.weight.data, norm.variance_epsilon)
    return x, residual
