"""Joins the prefix writer to the model's attention layers, in the worker process."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from adapter_server.bridge.cache_shape import cache_shape
from adapter_server.bridge.contract import worker as patches
from prompt_adapter.prefix.writer import CacheLayer, PrefixWriter


class PrefixLayers:
    def __init__(self, model: Any, config: Any, writer: PrefixWriter) -> None:
        """Make it once the KV cache exists. `problem` says why it cannot be used, if so.

        It records the keys and values of the next step, for the self-check.
        """
        self._writer, self._recording = writer, ExitStack()
        self._recorded: dict[Any, torch.Tensor] = {}
        connector = get_kv_transfer_group()
        connector = getattr(connector, "_connectors", [connector])[0]
        modules = config.compilation_config.static_forward_context
        groups = {name: at for at, g in enumerate(connector.groups) for name in g.layer_names}
        # A draft model's layers get no prefix. They find the zeros of a new block in its place.
        own = {layer for layer in model.modules() if not _shares_cache(layer)}
        groups = {name: at for name, at in groups.items() if modules[name] in own}
        self.problem = _problem({name: modules[name] for name in groups}, config)
        names = [] if self.problem else sorted(groups, key=extract_layer_index)
        self._attentions = [modules[name] for name in names]
        layers = [CacheLayer(groups[name], partial(_write, modules[name])) for name in names]
        connector.write = partial(writer.write, layers=layers)
        for attention in self._attentions:
            self._recording.enter_context(patches.RECORD.during(attention.impl, self._record))

    def load_recorded(self, digest: str, tokens: int) -> str | None:
        """Makes a prefix of the first tokens that were recorded, or says why it cannot."""
        self._recording.close()
        layers = [self._recorded.pop(attention, torch.empty(0)) for attention in self._attentions]
        if any(len(layer) < tokens for layer in layers):
            return "it must see attention run, which needs the default cudagraph_mode"
        size = max(layer.shape[-1] for layer in layers)
        padded = [pad(layer[:tokens], (0, size - layer.shape[-1])) for layer in layers]
        self._writer.keep(digest, torch.stack(padded, dim=1))
        return None

    def _record(self, forward: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        self._recorded.setdefault(layer, torch.stack(args[1:3], dim=1))
        return forward(layer, *args, **kwargs)


def _write(attention: Any, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
    """A layer with smaller heads takes the beginning of each, as in PEFT."""
    keys, values = (half[..., : attention.head_size].contiguous() for half in (keys, values))
    attention.impl.do_kv_cache_update(attention, keys, values, attention.kv_cache, slots)


def _shares_cache(layer: Any) -> bool:
    return getattr(layer, "kv_sharing_target_layer_name", None) is not None


def _problem(layers: dict[str, Any], config: Any) -> str | None:
    model = config.model_config
    count, head_size = cache_shape(model).layers, model.get_head_size()
    plain = all(
        isinstance(layer, Attention)
        and layer.head_size == layer.head_size_v <= head_size
        and layer.num_kv_heads == model.get_num_kv_heads(config.parallel_config)
        for layer in layers.values()
    )
    if not plain or sorted(map(extract_layer_index, layers)) != list(range(count)):
        return "prefixes need a KV cache of one shape in every layer; serve another model"
    for layer in layers.values():
        if layer.attn_backend.forward_includes_kv_cache_update:
            name = layer.attn_backend.get_name()
            return f"{name} cannot take prefixes; choose another --attention-backend"
    return None
