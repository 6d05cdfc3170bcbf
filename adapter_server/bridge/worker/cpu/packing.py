"""Gives linear layers our own matrix product, or else a quicker form of torch's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.platforms import current_platform

from adapter_cpu.decoder.stages import packed_linear
from adapter_cpu.linear.widened import opaque_widened_linear, widened_linear
from adapter_cpu.native.panels import Memory, pack
from adapter_cpu.native.primitives import RAW_TYPES
from adapter_server.bridge.contract import cpu as patches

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

    with patches.CHOOSE_PRODUCT.during(utils, pack_layer):
        yield


def is_packed(linear: Any) -> bool:
    """Whether it runs only our product. Another method may do more, even by plain weights."""
    return type(linear.quant_method) is UnquantizedLinearMethod and hasattr(linear, "panels")


def why_no_packing() -> str | None:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "this CPU has no AVX2"
    if torch.cpu._is_amx_tile_supported():
        return "vLLM has products made for this CPU's AMX"
    return "vLLM has zentorch's products" if current_platform.is_zen_cpu() else None


def widen_products(model: torch.nn.Module, config: Any) -> None:
    """For the layers that are left to torch. `config` is the `VllmConfig`."""
    linear = opaque_widened_linear if config.compilation_config.mode else widened_linear
    for layer in model.modules():
        # Where vLLM has a kernel of its own, it has taken the weight away.
        is_torchs = hasattr(layer, "cpu_linear") and not hasattr(layer, "panels")
        if is_torchs and layer.get_parameter("weight").numel():
            patches.CPU_LINEAR.set(layer, linear)
