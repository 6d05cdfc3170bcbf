"""Compares the direct pass with vLLM's layers on a made-up step, before any request is served."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadata

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Segment, Stamp, Step
from adapter_cpu.lora.factors import FactorPair
from adapter_server.bridge.worker.cpu.attention import scheduled
from adapter_server.bridge.worker.cpu.direct_pass import DirectPass
from adapter_server.bridge.worker.lora.loaded import LoadedLoras

_TOKENS, _RANK = 12, 4
_SOFT_PROMPT = Stamp("direct-check", virtual_tokens=3)
# Of the difference, as a share of the result's norm. vLLM's layers round far more often.
_LIMITS = {torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 0.2}


@torch.inference_mode()
def difference(decoder: Any, config: Any, loras: LoadedLoras | None) -> str | None:
    """Says how the two differ, if they do.

    Only the first and the last layer run. A whole trained model would magnify bfloat16's rounding
    until it looked like a fault, and would take far longer.
    """
    ends = dict.fromkeys((decoder.layers[0], decoder.layers[-1]))
    short = copy(decoder)
    short._modules = decoder._modules | {"layers": torch.nn.ModuleList(ends)}
    tokens = min(_TOKENS, config.scheduler_config.max_num_batched_tokens)
    lengths = [length for length in (tokens // 2, tokens - tokens // 2) if length]
    dtype, attentions = config.model_config.dtype, [layer.self_attn.attn for layer in ends]
    # A quantised cache turns a small difference into a step of its own size.
    limit = _LIMITS[dtype if attentions[0].kv_cache.dtype == dtype else torch.bfloat16]
    try:
        direct = DirectPass(short, config, loras)
        with _made_up_step(attentions, config, lengths), _made_up_lora(loras, lengths):
            for what, found, expected in _results(short, direct, config.model_config, lengths):
                gap, size = (found.float() - expected.float()).norm(), expected.float().norm()
                if not gap <= limit * size:
                    return f"its {what} differ from those of vLLM's layers by {gap / size:.1%}"
    except Exception as error:  # A newer vLLM may differ in any way, and its layers still work.
        return f"its comparison with vLLM's layers fails with {error!r}"
    return None


def _results(
    decoder: Any, direct: DirectPass, facts: Any, lengths: list[int]
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """For each way through the pass: what is compared, its own values, and vLLM's."""
    tokens, caches = sum(lengths), [layer.kv_cache for layer in direct.attentions]
    ids = torch.arange(tokens) * 3 + facts.hf_text_config.vocab_size // 4
    # The positions span the context, since some kinds of rotation change only far into it.
    last = min(facts.max_model_len, direct.most_positions) - 1
    x, positions = decoder.embed_input_ids(ids), torch.arange(tokens) * last // tokens
    # The pass has been told of no step, so it leaves this call to vLLM's layers.
    expected, cached = decoder.forward(None, positions, None, x.clone()), torch.stack(caches)

    ways = [("outputs around vLLM's attention", direct.run_in_pieces, np.arange(tokens))]
    if direct.own_attention.fits(tokens):
        soft = [Segment({Kind.SOFT_PROMPT: _SOFT_PROMPT}, range(tokens - lengths[-1], tokens))]
        # The second step leaves the soft prompt's rows behind, and the third reuses them.
        for what, segments, read in (
            ("outputs", [], np.arange(tokens)),
            ("outputs beside skipped rows", soft, np.cumsum(lengths) - 1),
            ("outputs with reused rows", soft, np.arange(tokens)),
        ):
            run = partial(direct.run_at_once, step=Step(segments, ids, x), read=read)
            ways.append((what, run, read))
    for what, way, read in ways:
        for cache in caches:
            cache.zero_()
        yield what, way(x, positions)[read], expected[read]
        if cached.dtype == facts.dtype:
            yield what.replace("outputs", "keys and values"), torch.stack(caches), cached


@contextmanager
def _made_up_step(attentions: Sequence[Any], config: Any, lengths: list[int]) -> Iterator[None]:
    """Meanwhile, the layers see new requests of these lengths, each in one block of a new cache."""
    block, starts = attentions[0].kv_cache.shape[2], [0, *accumulate(lengths)]
    tables = torch.arange(len(lengths), dtype=torch.int32).flip(0)[:, None]
    slots = torch.cat([t * block + torch.arange(n) for t, n in zip(tables, lengths, strict=True)])
    by_window = {
        window: CPUAttentionMetadata(
            max_query_len=max(lengths),
            max_seq_len=max(lengths),
            block_table=tables,
            slot_mapping=slots,
            **scheduled(layer, config.model_config.dtype, starts, lengths, causal=True),
        )
        for window, layer in {each.impl.sliding_window: each for each in attentions}.items()
    }
    steps = {layer.layer_name: by_window[layer.impl.sliding_window] for layer in attentions}
    with ExitStack() as stack:
        for layer in attentions:
            cache = layer.kv_cache.new_zeros(len(lengths), *layer.kv_cache.shape[1:])
            stack.enter_context(patch.object(layer, "kv_cache", cache))
        with set_forward_context(steps, config, slot_mapping=dict.fromkeys(steps, slots)):
            yield


@contextmanager
def _made_up_lora(loras: LoadedLoras | None, lengths: list[int]) -> Iterator[None]:
    """Meanwhile, the last request has a LoRA that changes each linear layer by about a tenth."""
    if not loras:
        yield
        return
    wrapper, draw = loras.wrapper, partial(torch.randn, generator=torch.Generator().manual_seed(0))
    factors = {
        layer: [
            FactorPair(draw(_RANK, layer.inputs) / layer.inputs**0.5, draw(width, _RANK) / 20)
            for width in layer.widths
        ]
        for layer in wrapper.layers
    }
    wrapper.kernel.plan([0] * sum(lengths[:-1]) + [1] * lengths[-1], {1: wrapper.hold(factors)})
    try:
        yield
    finally:
        wrapper.kernel.plan([], {})
