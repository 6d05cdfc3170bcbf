import torch

from prompt_adapter.prefix.writer import CacheLayer, Placement, PrefixLoad, PrefixWriter, place
from tests.support.holders import site


def test_placement_skips_what_is_cached_or_behind_a_sliding_window():
    assert place(0, 5, [7, 2], 4) == Placement(0, [28, 29, 30, 31, 8])
    assert place(4, 5, [7, 2], 4) == Placement(4, [8])
    assert place(0, 6, [None, 2], 4) == Placement(4, [8, 9])
    assert place(0, 4, [None, 2], 4) == Placement(4, [])


def test_each_layer_gets_its_own_entries_at_its_groups_slots():
    entries, written = torch.randn(6, 2, 2, 3, 8), []
    writer = PrefixWriter(site(cache_shape=(2, 3, 8), own_heads=slice(1, 3)))
    writer.load("digest", {"prompt_embeddings": entries.flatten(1)})
    entries = entries[:, :, :, 1:]
    layers = [CacheLayer(group, lambda *tensors: written.append(tensors)) for group in (1, 0)]
    writer.write(PrefixLoad("digest", [place(0, 6, [0, 1], 4), place(0, 6, [None, 3], 4)]), layers)
    expected = [
        (entries[4:, 0, 0], entries[4:, 0, 1], torch.tensor([12, 13])),
        (entries[:, 1, 0], entries[:, 1, 1], torch.arange(6)),
    ]
    torch.testing.assert_close(written, expected, atol=0, rtol=0)
