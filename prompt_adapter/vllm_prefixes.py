"""Joins the prefix writer to the model's attention layers, in the worker process."""

from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from prompt_adapter.placeholders import PREFIX_KEY, VirtualTokens
from prompt_adapter.prefix_reader import as_entries
from prompt_adapter.prefix_writer import CacheLayer, PrefixWriter


class Prefixes:
    def __init__(self, config: Any, runner: Any, device: torch.device) -> None:
        """Make it once the KV cache exists. `problem` says why it cannot be used, if so."""
        self._writer = PrefixWriter(config.model_config.dtype, device)
        self._recorded: dict[Any, torch.Tensor] = {}
        connector = get_kv_transfer_group()
        connector = getattr(connector, "_connectors", [connector])[0]
        modules = config.compilation_config.static_forward_context
        groups = {name: at for at, g in enumerate(connector.groups) for name in g.layer_names}
        self.problem = _problem({name: modules[name] for name in groups}, config.model_config)
        names = [] if self.problem else sorted(groups, key=extract_layer_index)
        self._attentions = [modules[name] for name in names]
        layers = [CacheLayer(groups[name], partial(_write, modules[name])) for name in names]
        connector.write = partial(self._writer.write, layers=layers)
        if hasattr(runner, "_get_prompt_logprobs_dict"):
            _leave_prefixes_unscored(runner)

    def load(self, digest: str, rows: torch.Tensor) -> None:
        """`rows` as PEFT saves them. With more ranks than heads, neighbours share a head."""
        attention = self._attentions[0]
        entries = as_entries(rows, len(self._attentions), attention.head_size)
        rank, ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        first = rank * entries.shape[3] // ranks
        self._writer.load(digest, entries.narrow(3, first, attention.num_kv_heads))

    def drop(self, digest: str) -> None:
        self._writer.drop(digest)

    def entries(self, digest: str) -> torch.Tensor:
        return self._writer.entries(digest)

    def start_recording(self) -> None:
        """Keep the keys and values of the next step, for the self-check."""

        def record(
            forward: Any, layer: Any, query: Any, key: Any, value: Any, *a: Any, **k: Any
        ) -> Any:
            self._recorded.setdefault(layer, torch.stack([key, value], dim=1))
            return forward(layer, query, key, value, *a, **k)

        for attention in self._attentions:
            attention.impl.forward = partial(record, attention.impl.forward)

    def load_recorded(self, digest: str, tokens: int) -> str | None:
        """Makes a prefix of the first tokens that were recorded, or says why it cannot."""
        recorded, self._recorded = self._recorded, {}
        for attention in self._attentions:
            del attention.impl.forward
        if any(len(recorded.get(attention, ())) < tokens for attention in self._attentions):
            return "the prefix self-check must see attention run; use the default cudagraph_mode"
        layers = [recorded[attention][:tokens] for attention in self._attentions]
        self._writer.load(digest, torch.stack(layers, dim=1))
        return None


def _write(attention: Any, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
    attention.impl.do_kv_cache_update(attention, keys, values, attention.kv_cache, slots)


def _problem(layers: dict[str, Any], config: Any) -> str | None:
    count, head_size = config.get_total_num_hidden_layers(), config.get_head_size()
    plain = all(
        isinstance(layer, Attention)
        and layer.kv_sharing_target_layer_name is None
        and layer.head_size == layer.head_size_v == head_size
        for layer in layers.values()
    )
    if (
        not plain
        or len({layer.num_kv_heads for layer in layers.values()}) != 1
        or sorted(map(extract_layer_index, layers)) != list(range(count))
    ):
        return "prefixes need a KV cache of one shape in every layer; serve another model"
    for layer in layers.values():
        if layer.attn_backend.forward_includes_kv_cache_update:
            name = layer.attn_backend.get_name()
            return f"{name} cannot take prefixes; choose another --attention-backend"
    return None


def _leave_prefixes_unscored(runner: Any) -> None:
    """The V1 runner returns rows that it never wrote for the tokens that it did not compute."""
    score = runner._get_prompt_logprobs_dict

    def score_real_tokens(*args: Any, **kwargs: Any) -> Any:
        scores = score(*args, **kwargs)
        for request_id, rows in scores.items():
            params = runner.requests[request_id].sampling_params
            if prefix := VirtualTokens.of(params, PREFIX_KEY):
                scores[request_id] = type(rows)(*(field[prefix.length :] for field in rows[:3]))
        return scores

    runner._get_prompt_logprobs_dict = score_real_tokens
