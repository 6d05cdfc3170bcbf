"""Prefix writes and LoRA on the vocabulary. They need torch and a GPU, but no vLLM."""

from contextlib import contextmanager

import pytest
import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Step
from lora_bridge.factors import EMBEDDING, Factors, factor_keys
from lora_bridge.lora.vocabulary import VocabularyLoras
from prompt_adapter.prefix.writer import CacheLayer, PrefixLoad, PrefixWriter, place
from tests.support.holders import segment, site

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
    writer = PrefixWriter(site("cuda"))
    writer.load("digest", {"prompt_embeddings": entries.flatten(1)})

    def write(keys, values, slots):
        cache.index_copy_(1, slots, torch.stack([keys, values]))

    with on_a_busy_gpu():
        writer.write(PrefixLoad("digest", [place(0, 40, [1, 0], 32)]), [CacheLayer(0, write)])
    assert torch.equal(cache.roll(32, 1)[:, :40].cpu(), entries[:, 0].transpose(0, 1))


def test_more_embedding_loras_than_slots():
    loras = {name: Factors(torch.randn(4, 50), torch.randn(16, 4)) for name in "abc"}
    holder = VocabularyLoras(site("cuda"), 1)
    for name, lora in loras.items():
        holder.load(name, dict(zip(factor_keys(EMBEDDING), (lora.a, lora.b), strict=True)))
    embeds, ids = torch.zeros(3, 16, device="cuda"), torch.arange(3, device="cuda")
    segments = [segment(Kind.LORA, name, at, 1) for at, name in enumerate(loras)]
    with on_a_busy_gpu():
        holder.apply(Step(segments, ids, embeds))
    expected = [lora.b @ lora.a[:, at] for at, lora in enumerate(loras.values())]
    torch.testing.assert_close(embeds.cpu(), torch.stack(expected))
