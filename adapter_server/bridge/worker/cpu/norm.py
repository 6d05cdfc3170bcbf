"""Uses vLLM's fused kernel for RMS norms, which a CPU leaves to a compiler that LoRA turns off."""

from typing import Any

import torch
from vllm.model_executor.custom_op import maybe_get_oot_by_class
from vllm.model_executor.layers.layernorm import RMSNorm

# The kernel takes only whole vectors of the processor.
_VECTOR_WIDTH = 16


def fuse_norms() -> None:
    """Call it before the model is built. A plugin that has replaced the norm keeps its own."""
    if maybe_get_oot_by_class(RMSNorm) is RMSNorm:
        RMSNorm.register_oot(FusedRMSNorm)


class FusedRMSNorm(RMSNorm):
    @property
    def is_plain(self) -> bool:
        return bool(self.has_weight and self.variance_size_override is None)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is None or self.hidden_size % _VECTOR_WIDTH or not self.is_plain:
            return self.forward_native(x, residual)
        fits = x.ndim == 2 and x.dtype == residual.dtype == self.weight.dtype
        if not (fits and x.is_contiguous() and residual.is_contiguous()):
            return self.forward_native(x, residual)
        torch.ops._C.fused_add_rms_norm(x, residual, self.weight.data, self.variance_epsilon)
        return x, residual
