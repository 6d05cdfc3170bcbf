"""Joins the prefix writer to the model's attention layers, in the worker process."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from adapter_server.bridge.contract import worker as patches
from prompt_adapter.prefix.writer import CacheLayer, PrefixWriter


class PrefixLayers:
    def __init__(self, config: Any, writer: PrefixWriter) -> None:
        """Make it once the KV cache exists. `problem` says why it cannot be used, if so.

        It records the keys and values of the next step, for the self-check.
        """
        self._writer, self._recording = writer, ExitStack()
        self._recorded: dict[Any, torch.Tensor] = {}
        connector = get_kv_transfer_group()
        connector = getattr(connector, "_connectors", [connector])[0]
        modules = config.compilation_config.static_forward_context
        groups = {name: at for at, g in enumerate(connector.groups) for name in g.layer_names}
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
        self._writer.keep(digest, torch.stack([layer[:tokens] for layer in layers], dim=1))
        return None

    def _record(self, forward: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        self._recorded.setdefault(layer, torch.stack(args[1:3], dim=1))
        return forward(layer, *args, **kwargs)


def _write(attention: Any, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
    attention.impl.do_kv_cache_update(attention, keys, values, attention.kv_cache, slots)


def _problem(layers: dict[str, Any], config: Any) -> str | None:
    model = config.model_config
    count, head_size = model.get_total_num_hidden_layers(), model.get_head_size()
    plain = all(
        isinstance(layer, Attention)
        and layer.kv_sharing_target_layer_name is None
        and layer.head_size == layer.head_size_v == head_size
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
