"""Prefix writes and LoRA on the vocabulary. They need torch and a GPU, but no vLLM."""

from contextlib import contextmanager

import pytest
import torch

from lora_bridge.factors import Factors
from lora_bridge.vocabulary import FactorSlots, add_to_embeddings
from prompt_adapter.prefix_writer import CacheLayer, PrefixLoad, PrefixWriter, place

pytestmark = pytest.mark.gpu


@contextmanager
def on_a_busy_gpu():
    """Every copy is still queued when the block ends, and waiting for one is an error."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(10**9)
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_prefix_reaches_its_cache_slots():
    entries, cache = torch.randn(40, 1, 2, 2, 64), torch.zeros(2, 64, 2, 64, device="cuda")
    writer = PrefixWriter(torch.float32, cache.device)
    writer.load("digest", entries)

    def write(keys, values, slots):
        cache.index_copy_(1, slots, torch.stack([keys, values]))

    with on_a_busy_gpu():
        writer.write(PrefixLoad("digest", [place(0, 40, [1, 0], 32)]), [CacheLayer(0, write)])
    assert torch.equal(cache.roll(32, 1)[:, :40].cpu(), entries[:, 0].transpose(0, 1))


def test_more_embedding_loras_than_slots():
    loras = {name: Factors(torch.randn(4, 50), torch.randn(16, 4)) for name in "abc"}
    slots = FactorSlots(torch.empty(1, 4 * 66, device="cuda"))
    for name, factors in loras.items():
        slots.load(name, factors)
    embeds, ids = torch.zeros(3, 16, device="cuda"), torch.arange(3, device="cuda")
    with on_a_busy_gpu():
        for factors, rows in slots.groups(
            (name, range(at, at + 1)) for at, name in enumerate(loras)
        ):
            add_to_embeddings(embeds, ids, factors, rows)
    expected = [lora.b @ lora.a[:, at] for at, lora in enumerate(loras.values())]
    torch.testing.assert_close(embeds.cpu(), torch.stack(expected))
