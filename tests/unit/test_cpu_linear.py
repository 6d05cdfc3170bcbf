import pytest
import torch

from adapter_cpu.decoder.stages import Program, packed_linear, product
from adapter_cpu.linear.widened import widened_linear
from adapter_cpu.lora.factors import Layer
from adapter_cpu.native.panels import pack
from adapter_cpu.native.primitives import row_dtype
from adapter_cpu.native.records import Op
from tests.unit.test_cpu_kernel import MIXES, planned, reference

pytestmark = pytest.mark.usefixtures("two_threads")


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), [(3, 5), (16, 64), (203, 1601)])
def test_packed_weights_give_the_product_for_any_number_of_rows(dtype, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs)
    for rows in [(), *((count,) for count in (*range(14), 97, 200)), (2, 5)]:
        x = torch.randn(*rows, 2 * inputs).to(dtype)[..., ::2]
        for shift in (None, bias.to(dtype)):
            expected = x.double() @ weight.double().T + (0 if shift is None else shift.double())
            actual = packed_linear(x, pack(weight), shift, outputs)
            assert actual.dtype == dtype
            limits = {"atol": 2e-5, "rtol": torch.finfo(dtype).eps}
            torch.testing.assert_close(actual.double(), expected, **limits)


def test_a_broken_row_spoils_no_other():
    x, weight = torch.randn(13, 40), torch.randn(20, 40)
    x[4, 7], x[9, 0] = torch.nan, torch.inf
    is_finite = packed_linear(x, pack(weight), None, 20).isfinite()
    assert is_finite.any(1).tolist() == is_finite.all(1).tolist() == x.isfinite().all(1).tolist()


def test_the_gate_is_silu_over_the_whole_range():
    gate = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([torch.nan, 1e30, -1e30])])
    x, y = torch.stack([gate, torch.full_like(gate, 3)], dim=1), torch.empty(len(gate), 16)
    weight = torch.eye(2).repeat_interleave(16, dim=0)
    Program(product(Op.GATED_PRODUCT, x, y, pack(weight), None), torch.float32).run(x)
    expected = 3 * torch.nn.functional.silu(gate)[:, None].expand_as(y)
    torch.testing.assert_close(y, expected, atol=1e-20, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", [Op.PRODUCT, Op.ADD_PRODUCT, Op.GATED_PRODUCT], ids=repr)
@pytest.mark.parametrize(("rank", "inputs"), [(1, 48), (16, 1600), (71, 576)])
def test_a_product_adds_each_rows_own_lora(dtype, op, rank, inputs):
    layer = Layer(1, inputs, (176, 176) if op == Op.GATED_PRODUCT else (80, 16, 208))
    for ids in (*MIXES.values(), [0] * 100 + [3, 1, 2] * 40 + [0] * 100):
        kernel, factors = planned(ids, layer, rank, dtype)
        weight = (torch.randn(sum(layer.widths), inputs) / inputs**0.5).to(dtype)
        x, bias = torch.randn(len(ids), inputs).to(row_dtype(dtype)), torch.randn(len(weight))
        expected = reference(x.float() @ weight.float().T + bias, x, ids, factors, layer)
        y = torch.randn_like(expected)
        if op == Op.ADD_PRODUCT:
            expected += y
        elif op == Op.GATED_PRODUCT:
            gate, up = expected.chunk(2, dim=1)
            expected, y = torch.nn.functional.silu(gate) * up, x.new_empty(gate.shape)
        stages = product(op, x, y, pack(weight), bias, range(1, 1 + len(layer.widths)))
        Program(stages, dtype).run(x, plan=kernel.planned(len(ids)))
        torch.testing.assert_close(y.float(), expected, atol=5e-5, rtol=torch.finfo(y.dtype).eps)
