import pytest
import torch

from lora_bridge.cpu_kernel import add_lora, group_tokens, used_rank

TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
MIXES = {
    "decode": [0, -1, 3, 1, 3, -1, 2],
    "no lora": [-1, -1],
    "gaps between slots": [3, 0, 0, 3],
    "skewed": [1] * 67 + [0, -1, 2] + [3] * 9,
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rank", [1, 7, 64])
@pytest.mark.parametrize("slots", MIXES.values(), ids=MIXES)
def test_matches_a_token_by_token_reference(dtype, rank, slots):
    torch.manual_seed(0)
    x, fused = torch.randn(len(slots), 37).to(dtype), torch.randn(len(slots), 30).to(dtype)
    a = (torch.randn(4, rank, 37) / 37**0.5).to(dtype)
    b = (torch.randn(4, 19, rank) / rank**0.5).to(dtype)
    before, expected = fused.clone(), fused.float().clone()
    for row, slot in enumerate(slots):
        if slot >= 0:
            expected[row, 5:24] += b[slot].float() @ a[slot].float() @ x[row].float()

    for bucket in group_tokens(slots):
        add_lora(fused[:, 5:24], x, a, b, bucket)

    torch.testing.assert_close(fused.float(), expected, atol=TOLERANCES[dtype], rtol=0)
    without_lora = torch.tensor(slots) < 0
    assert torch.equal(fused[without_lora], before[without_lora])


def test_decode_tokens_are_not_padded_to_a_prefill():
    buckets = group_tokens([0] * 1000 + [1, 2, 3])
    assert sum(len(bucket.padded_rows) for bucket in buckets) == 1003


def test_used_rank_ends_at_the_last_row_with_a_value():
    a = torch.zeros(8, 3)
    assert used_rank(a) == 0
    a[4, 1] = -1
    assert used_rank(a) == 5
