"""Gives linear layers our own matrix product on a CPU that has AVX2 and nothing wider."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from vllm.model_executor.layers import utils
from vllm.platforms import current_platform

from adapter_commons.worker.native import RAW_TYPES
from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.worker.cpu.stages import pack, packed_linear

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
    pack_once = cache(lambda shared: pack(shared.data))

    def pack_layer(dispatch: Any, layer: Any, remove_weight: bool) -> None:
        weight = layer.weight.data
        if weight.is_meta or weight.ndim != 2 or weight.dtype not in RAW_TYPES:
            dispatch(layer, remove_weight)
            return
        if type(layer).__name__ == "VocabParallelEmbedding" and not is_tied:
            # vLLM readies every embedding for use as a head.
            vars(layer)["cpu_linear"] = torch.nn.functional.linear
            return
        layer.panels = pack(weight) if remove_weight else pack_once(layer.weight)
        outputs = len(weight)
        vars(layer)["cpu_linear"] = lambda x, _, bias: linear(x, layer.panels, bias, outputs)
        if remove_weight:
            layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)

    if torch.backends.cpu.get_cpu_capability() != "AVX2" or current_platform.is_zen_cpu():
        yield
        return
    with patches.CHOOSE_PRODUCT.during(utils, pack_layer):
        yield
