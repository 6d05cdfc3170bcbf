"""Describes this worker's model to the kinds."""

from itertools import islice
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from adapter_commons.worker.holder import Site
from adapter_server.bridge import messages
from adapter_server.bridge.cache_shape import cache_shape
from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.worker.backend import Backend
from adapter_server.bridge.worker.head import head_of
from adapter_server.bridge.worker.lora.layers import one_of_each
from adapter_server.bridge.worker.lora.loaded import LoadedLoras


def embed_added_tokens_as_the_last(model: Any, vocabulary: int) -> None:
    """Adapters then put their own rows in the place of the last token's."""

    @patches.EMBED.around(model)
    def embed_known(embed: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return embed(input_ids.clamp(max=vocabulary - 1), *args, **kwargs)


def describe_site(model: Any, config: Any, backend: Backend, loras: LoadedLoras | None) -> Site:
    """`config` is the `VllmConfig`."""
    facts, group, room = config.model_config, get_tp_group(), messages.engine_room(config)
    device, scales = backend.runner.device, loras.scales if loras else None
    shape = cache_shape(facts)
    first = group.rank_in_group * shape.heads // group.world_size

    @torch.inference_mode()
    def embed(token_ids: list[int]) -> Any:
        return model.embed_input_ids(torch.tensor(token_ids, device=device))

    return Site(
        device,
        facts.dtype,
        room.vocabulary,
        facts.get_inputs_embeds_size(),
        shape,
        slice(first, first + facts.get_num_kv_heads(config.parallel_config)),
        embed,
        _embedding_scale(model, room.vocabulary, device),
        head_of(model, config) is not None,
        one_of_each(loras.manager) if loras else {},
        room.extra_tokens,
        scales is not None,
        {name: len(each.norm.weight) for name, each in scales.norms.items()} if scales else {},
        backend.linear,
        dict(islice(loras.experts.shapes.items(), 2)) if loras else {},
    )


@torch.inference_mode()
def _embedding_scale(model: Any, vocabulary: int, device: torch.device) -> float | None:
    tables = [
        module
        for module in model.modules()
        if isinstance(module, VocabParallelEmbedding)
        and not isinstance(module, ParallelLMHead)
        and module.org_vocab_size == vocabulary
    ]
    if not tables:
        return None
    token_ids = torch.linspace(0, vocabulary - 1, 16, device=device).long()
    rows = VocabParallelEmbedding.forward(tables[0], token_ids).double()
    embeds = model.embed_input_ids(token_ids).double()
    if rows.shape != embeds.shape:
        return None
    scale = (rows * embeds).sum() / (rows * rows).sum()
    return float(scale) if (embeds - scale * rows).norm() <= 0.01 * embeds.norm() else None
