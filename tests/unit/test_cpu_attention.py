"""Our attention against torch's, and our writes to the cache against vLLM's own operator."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import _custom_ops as ops

from adapter_cpu.decoder.stages import Program, attending
from adapter_cpu.native.primitives import row_dtype
from adapter_server.bridge.worker.cpu.attention import OwnAttention

pytestmark = pytest.mark.usefixtures("two_threads")
# For each request, how many tokens it has, and how many of them are in this step.
REQUESTS = [(1, 1), (33, 1), (70, 70), (5, 0), (150, 23), (32, 2), (16, 16)]
NEW = [new for _, new in REQUESTS]
LAYER = 1


def write(cache, keys, values, slots):
    blocks, kv_heads, block, _ = cache.shape
    halves = cache.view(blocks, kv_heads, 2 * block, -1).chunk(2, dim=2)
    ops.cpu_attn_reshape_and_cache(keys, values, *halves, slots, "vec16" if block % 32 else "vec")


def attended(dtype, kv_heads, group, head, block, known=None, spoil=lambda queries, keys: None):
    """The outputs of the tokens that are not `known`, and torch's."""
    torch.manual_seed(0)
    tables = torch.randperm(10 * len(REQUESTS), dtype=torch.int32).view(len(REQUESTS), -1)
    # What lies behind a request's last token must not count.
    cache, filled = torch.full((2, tables.numel(), kv_heads, block, 2 * head), torch.nan).to(dtype)
    queries, expected, pairs, new_slots = (
        3 * torch.randn(sum(NEW), kv_heads * group, head),
        [],
        [],
        [],
    )
    for (length, new), table, own in zip(REQUESTS, tables, queries.split(NEW), strict=True):
        keys, values = torch.randn(2, length, kv_heads, head).to(dtype)
        spoil(own, keys)
        at, old = torch.arange(length), length - new
        slots = table[at // block].long() * block + at % block
        write(filled, keys, values, slots)
        write(cache, keys[:old], values[:old], slots[:old])
        pairs.append(torch.cat([keys[old:], values[old:]], 1).flatten(1))
        new_slots.append(slots[old:])
        keys, values = (each.double().repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", own.double(), keys) / head**0.5
        weights = scores.masked_fill(at > at[old:, None], -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
    step = SimpleNamespace(
        query_start_loc=torch.tensor([0, *accumulate(NEW)], dtype=torch.int32),
        seq_lens=torch.tensor([length for length, _ in REQUESTS], dtype=torch.int32),
        block_table=tables,
    )
    pairs, slots, places = torch.cat(pairs), torch.cat(new_slots), np.zeros((sum(NEW), 2), np.int64)
    live = torch.ones(sum(NEW), dtype=torch.bool) if known is None else ~known
    places[:, 0] = live.cumsum(0).sub(1).masked_fill(~live, -1)
    kept = torch.zeros(sum(NEW), LAYER + 1, pairs.shape[1], dtype=dtype)
    if known is not None:
        kept[known, LAYER], places[:, 1] = pairs[known], [row.data_ptr() for row in kept]
    x = torch.cat([queries.flatten(1), pairs.float()], 1)[live]
    output = torch.zeros(len(x), queries[0].numel(), dtype=row_dtype(dtype))
    impl = SimpleNamespace(
        num_heads=kv_heads * group, num_kv_heads=kv_heads, head_size=head, scale=head**-0.5
    )
    attention = OwnAttention([SimpleNamespace(impl=impl)] * (LAYER + 1), dtype)
    attention.describe([torch.empty_like(cache), cache], step, slots, places)
    Program(attending(x, output, attention.step, LAYER), dtype).run(x)

    torch.testing.assert_close(cache, filled, atol=0, rtol=0, equal_nan=True)
    assert known is None or (kept[:, LAYER].equal(pairs) and not kept[:, :LAYER].any())
    return output.double(), torch.cat(expected)[live]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(3, 3, 64, 32), (2, 1, 48, 16), (1, 7, 128, 128)], ids=str)
def test_it_matches_torch(dtype, shape):
    actual, expected = attended(dtype, *shape)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=torch.finfo(dtype).eps)


def test_known_tokens_are_read_from_where_the_others_are_kept():
    known = torch.cat([torch.arange(new) < 16 for new in NEW])
    torch.testing.assert_close(*attended(torch.float32, 2, 4, 32, 32, known), atol=2e-5, rtol=0)


def test_an_overflow_shows_in_the_tokens_that_see_it():
    def spoil(queries, keys):
        queries[1:2, 0, 3], keys[60:61, 1, 0] = torch.inf, torch.nan

    actual, expected = attended(torch.float32, 2, 2, 32, 32, spoil=spoil)
    assert 0 < expected.isnan().float().mean() < 0.5
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0, equal_nan=True)
