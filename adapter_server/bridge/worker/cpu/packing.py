"""Gives linear layers our own matrix product on an x86 CPU, unless it has AMX."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.platforms import current_platform

from adapter_cpu.decoder.stages import packed_linear
from adapter_cpu.native.panels import Memory, pack
from adapter_cpu.native.primitives import RAW_TYPES
from adapter_server.bridge.contract import worker as patches

# Small layers share blocks, which are large enough for huge pages.
_BLOCK_BYTES = 2**26
# A compiler cannot look into the loops.
_opaque_linear = torch.library.custom_op(
    "adapter_server::packed_linear", packed_linear, mutates_args=()
)
_opaque_linear.register_fake(lambda x, panels, bias, outputs: x.new_empty(*x.shape[:-1], outputs))


@contextmanager
def packing_weights(config: Any) -> Iterator[None]:
    """Load the model within it. Each layer that it packs gets `panels`."""
    linear = _opaque_linear if config.compilation_config.mode else packed_linear

    is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
    memory = Memory(_BLOCK_BYTES)
    pack_once = cache(lambda shared: pack(shared.data, memory))

    def pack_layer(dispatch: Any, layer: Any, remove_weight: bool) -> None:
        weight = layer.weight.data
        if weight.is_meta or weight.ndim != 2 or weight.dtype not in RAW_TYPES:
            dispatch(layer, remove_weight)
            return
        if type(layer).__name__ == "VocabParallelEmbedding" and not is_tied:
            # vLLM readies every embedding for use as a head.
            vars(layer)["cpu_linear"] = torch.nn.functional.linear
            return
        layer.panels = pack(weight, memory) if remove_weight else pack_once(layer.weight)
        outputs = len(weight)
        vars(layer)["cpu_linear"] = lambda x, _, bias: linear(x, layer.panels, bias, outputs)
        if remove_weight:
            layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)

    if not _has_own_loops():
        yield
        return
    with patches.CHOOSE_PRODUCT.during(utils, pack_layer):
        yield


def is_packed(linear: Any) -> bool:
    """Whether it runs only our product. Another method may do more, even by plain weights."""
    return type(linear.quant_method) is UnquantizedLinearMethod and hasattr(linear, "panels")


def _has_own_loops() -> bool:
    """With Intel's matrix units or AMD's zentorch, vLLM has products made for them."""
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_vectors and not (torch.cpu._is_amx_tile_supported() or current_platform.is_zen_cpu())
