"""Which of the model's layers take a LoRA, in the worker process."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.linear import QKVParallelLinear

from adapter_commons.identity.checkpoint import LinearShape, bare
from adapter_server.bridge.contract import worker as patches
from lora_bridge.factors import EMBEDDING, HEAD, factor_keys, last_name
from lora_bridge.fit import BYPASSED_LAYERS

# Layers of other names may take inputs of a form of their own.
_USUAL_LAYERS = re.compile(r"(q|k|v|qkv|o|gate|up|gate_up|down)_proj")


def leave_embeddings_unwrapped(runner: Any) -> None:
    """Call it before the model loads. `VocabularyLoras` adapts the embedding and the head."""

    @patches.WRAP_MODEL.around(runner)
    def wrap_linear_layers(wrap: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for module in model.modules():
            if hasattr(module, "embedding_modules"):
                vars(module)["embedding_modules"] = {}
        return wrap(model, *args, **kwargs)


def one_of_each(manager: Any) -> dict[str, LinearShape]:
    """The first layer of each usual name, or else the very first, by vLLM's names."""
    first = {last_name(name): (name, shape) for name, shape in reversed([*_offered(manager)])}
    usual = [layer for name, layer in first.items() if _USUAL_LAYERS.fullmatch(name)]
    return dict(usual or [*first.values()][-1:])


def adaptable_shapes(
    manager: Any, vocabulary: Mapping[str, LinearShape], modules: Iterable[str]
) -> dict[str, LinearShape]:
    """Those of `modules`, named as in PEFT, that a `LoRAModelManager` or `vocabulary` adapts."""
    offered = {m: shape for m, shape in _offered(manager) if last_name(m) not in (EMBEDDING, HEAD)}
    renames, shapes = rename_mapper(manager), {}
    for module in modules:
        name = vllm_name(module, renames)
        # Popped, since two modules with one name in vLLM would overwrite each other.
        if shape := vocabulary.get(bare(module)) or offered.pop(name, None):
            shapes[module] = shape
    return shapes


def rename_mapper(manager: Any) -> Any:
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    return mapper.get_rename_mapper() if mapper else None


def vllm_name(module: str, renames: Any) -> str:
    return str(parse_fine_tuned_lora_name(factor_keys(module)[0], renames)[0])


def _offered(manager: Any) -> Iterator[tuple[str, LinearShape]]:
    for layer, widths in offered_parts(manager):
        for part, width in widths.items():
            yield part, LinearShape(width, layer.base_layer.input_size)


def offered_parts(manager: Any) -> Iterator[tuple[Any, dict[str, int]]]:
    """Each layer that takes a LoRA, with the outputs of each module that it fuses."""
    for name, layer in manager.modules.items():
        if not isinstance(layer, BaseLinearLayerWithLoRA) or name.endswith(BYPASSED_LAYERS):
            continue
        widths = _unsharded_widths(layer.base_layer)
        parts = manager.packed_modules.get(name, [name])
        if len(parts) == 1:
            widths = [sum(widths)]
        if len(parts) == len(widths):
            yield layer, dict(zip(parts, widths, strict=True))


def _unsharded_widths(linear: Any) -> list[int]:
    if isinstance(linear, QKVParallelLinear):
        # `output_sizes` counts a KV head once for each rank that holds it.
        queries, keys, values = linear.output_sizes[:3]
        copies = linear.num_kv_head_replicas
        return [queries, keys // copies, values // copies]
    return list(getattr(linear, "output_sizes", None) or [linear.output_size])
