import pytest
import torch

from adapter_server.bridge.worker.cpu.linear import widened_linear


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [(1,), (9,), (2, 5)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_blocks_add_up_to_the_whole_product(dtype, tokens, has_bias):
    torch.manual_seed(0)
    x, weight = torch.randn(*tokens, 2048).to(dtype), (torch.randn(1100, 2048) / 45).to(dtype)
    bias = torch.randn(1100).to(dtype) if has_bias else None
    expected = x.double() @ weight.double().T + (bias.double() if has_bias else 0)
    actual = widened_linear(x, weight, bias)
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, atol=2e-2, rtol=torch.finfo(dtype).eps)
