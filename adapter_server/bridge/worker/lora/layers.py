"""Which of the model's layers take a LoRA, in the worker process."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.models.interfaces import SupportsLoRA, supports_lora
from vllm.platforms import current_platform

from adapter_commons.identity.checkpoint import LinearShape
from adapter_server.bridge.contract import worker as patches
from lora_bridge.factors import EMBEDDING, HEAD, USUAL_PARTS, last_name
from lora_bridge.fit import BYPASSED_LAYERS, SPLIT_BATCH_LAYERS

# Layers of other names may take inputs of a form of their own.
_USUAL_LAYERS = re.compile(r"(q|k|v|qkv|o|gate|up|gate_up|down)_proj")


def wrap_linear_layers(runner: Any) -> None:
    """Call it before the model loads. `VocabularyLoras` adapts the embedding and the head."""

    @patches.WRAP_MODEL.around(runner)
    def prepare_and_wrap(wrap: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        fused = _fused_layers(model) | getattr(model, "packed_modules_mapping", {})
        if not supports_lora(model):
            own = {"lora_manager": None}
            model.__class__ = type(type(model).__name__, (type(model), SupportsLoRA), own)
        vars(model)["packed_modules_mapping"] = fused
        for module in model.modules():
            if hasattr(module, "embedding_modules"):
                vars(module)["embedding_modules"] = {}
        wrapped = wrap(model, *args, **kwargs)
        _redirect_aliases(wrapped)
        for name, layer in list(wrapped.named_modules()):
            if name.endswith(SPLIT_BATCH_LAYERS) and isinstance(layer, BaseLinearLayerWithLoRA):
                wrapped.set_submodule(name, layer.base_layer)
        return wrapped


def _fused_layers(model: nn.Module) -> dict[str, list[str]]:
    """vLLM adapts a layer of several parts only if the model lists it, and many do not."""
    return {
        (leaf := name.rpartition(".")[2]): USUAL_PARTS.get(leaf, [leaf])
        for name, layer in model.named_modules()
        if isinstance(layer, QKVParallelLinear | MergedColumnParallelLinear)
    }


def _redirect_aliases(model: nn.Module) -> None:
    """A layer of experts holds its router, and a shared expert its gate, under a second name.

    vLLM leaves those pointing at the plain layer, which would silently ignore its LoRA.
    """
    modules = list(model.modules())
    wrappers = {m.base_layer: m for m in modules if isinstance(m, BaseLinearLayerWithLoRA)}
    for module in modules:
        for name, child in list(module._modules.items()):
            if (wrapper := wrappers.get(child, module)) is not module:
                setattr(module, name, wrapper)


def one_of_each(manager: Any) -> dict[str, LinearShape]:
    """The first layer of each usual name, or else the very first, by vLLM's names."""
    layers = reversed(linear_shapes(manager).items())
    first = {last_name(name): (name, shape) for name, shape in layers}
    usual = [layer for name, layer in first.items() if _USUAL_LAYERS.fullmatch(name)]
    return dict(usual or [*first.values()][-1:])


def linear_shapes(manager: Any) -> dict[str, LinearShape]:
    """Of the modules that a `LoRAModelManager` adapts, by vLLM's names."""
    return {
        part: LinearShape(width, layer.base_layer.input_size)
        for layer, widths in offered_parts(manager)
        for part, width in widths.items()
        if last_name(part) not in (EMBEDDING, HEAD)
    }


def offered_parts(manager: Any) -> Iterator[tuple[Any, dict[str, int]]]:
    """Each layer that takes a LoRA, with the outputs of each module that it fuses."""
    # These multiply by a copy of their routers' weights.
    fusing = [each for each in manager.model.modules() if getattr(each, "_fse_fuse_gate", False)]
    copied = {router for each in fusing for router in (each.gate, each.shared_expert_gate)}
    is_rocm = current_platform.is_rocm()
    for name, layer in manager.modules.items():
        if not isinstance(layer, BaseLinearLayerWithLoRA) or name.endswith(BYPASSED_LAYERS):
            continue
        # On ROCm, gpt-oss multiplies by its router's weight itself.
        if copied & {layer, layer.base_layer} or (is_rocm and name.endswith(".router")):
            continue
        widths = _unsharded_widths(layer.base_layer)
        parts = manager.packed_modules.get(name, [name])
        if len(parts) == 1:
            widths = [sum(widths)]
        elif last_name(parts[0]) == "in_proj_qkv":
            widths = [sum(widths[:3]), *widths[3:]]
        if len(parts) == len(widths):
            yield layer, dict(zip(parts, widths, strict=True))


def _unsharded_widths(linear: Any) -> list[int]:
    if isinstance(linear, QKVParallelLinear):
        # `output_sizes` counts a KV head once for each rank that holds it.
        queries, keys, values = linear.output_sizes[:3]
        copies = linear.num_kv_head_replicas
        return [queries, keys // copies, values // copies]
    return list(getattr(linear, "output_sizes", None) or [linear.output_size])
