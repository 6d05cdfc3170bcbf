import pytest
import torch

from adapter_cpu.lora.factors import FactorPair, Layer
from adapter_cpu.lora.kernel import Kernel
from adapter_cpu.lora.plain import PlainKernel

pytestmark = pytest.mark.usefixtures("two_threads")
# Relative to a value's size: sums are in float32, and the result is rounded once.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
MIXES = {
    "decode": [1, 0, 4, 2, 4, 0, 3],
    "one token": [3],
    "no lora": [0, 0],
    "skewed": [2] * 67 + [1, 0, 3] + [4] * 9,
}
OTHER = Layer(0, 5, (3,))


def random_factors(rank, layer, dtype):
    return [
        FactorPair(
            (torch.randn(rank, layer.inputs) / layer.inputs**0.5).to(dtype),
            (torch.randn(width, rank) / rank**0.5).to(dtype),
        )
        for width in layer.widths
    ]


def planned(ids, layer, rank, dtype, kind=Kernel):
    """Adapter 1 lacks the layer's first part, 2 has another rank, and 4 lacks the layer."""
    torch.manual_seed(0)
    factors = {
        1: [None, *random_factors(rank, layer, dtype)[1:]],
        2: random_factors(3, layer, dtype),
        3: random_factors(rank, layer, dtype),
    }
    kernel, parts = kind(dtype), layer.first_part + len(layer.widths)
    loras = {id: kernel.hold({layer: given}, parts) for id, given in factors.items()}
    loras[4] = kernel.hold({OTHER: random_factors(2, OTHER, dtype)}, parts)
    kernel.plan(ids, loras)
    return kernel, factors


def reference(y, x, ids, factors, layer):
    expected = y.float().clone()
    for row, id in enumerate(ids):
        for part, columns in zip(
            factors.get(id, ()), expected[row].split(layer.widths), strict=False
        ):
            if part:
                columns += part.b.float() @ (part.a.float() @ x[row].float())
    return expected


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rank", [1, 7, 16, 64])
@pytest.mark.parametrize("layer", [Layer(1, 37, (19, 1, 70)), Layer(1, 576, (192,))], ids=str)
@pytest.mark.parametrize("ids", MIXES.values(), ids=MIXES)
@pytest.mark.parametrize("kind", [Kernel, PlainKernel])
def test_matches_a_token_by_token_reference(dtype, rank, layer, ids, kind):
    kernel, factors = planned(ids, layer, rank, dtype, kind)
    # Views into wider tensors, with a row of padding behind the tokens.
    x = torch.randn(len(ids) + 1, layer.inputs + 3).to(dtype)[:, 3:]
    whole = torch.randn(len(ids) + 1, sum(layer.widths) + 7).to(dtype)
    expected = whole.float().clone()
    expected[:, 5:-2] = reference(whole[:, 5:-2], x, ids, factors, layer)
    untouched = expected == whole

    kernel.add(whole[:, 5:-2], x, layer)

    torch.testing.assert_close(whole.float(), expected, atol=1e-5, rtol=TOLERANCES[dtype])
    assert torch.equal(whole.float()[untouched], expected[untouched])


def test_other_dtypes_and_strides_are_converted():
    ids, layer = MIXES["decode"], Layer(1, 37, (19, 8))
    kernel, factors = planned(ids, layer, 8, torch.bfloat16)
    x, y = torch.randn(37, len(ids)).bfloat16().float().T, torch.zeros(len(ids), 27)
    expected = reference(y, x, ids, factors, layer)
    kernel.add(y, x, layer)
    torch.testing.assert_close(y, expected, atol=1e-5, rtol=TOLERANCES[torch.float32])
    kernel.add(turned := torch.zeros(27, len(ids)).T, x, layer)
    torch.testing.assert_close(turned, expected, atol=1e-5, rtol=TOLERANCES[torch.bfloat16])


def test_tensors_that_do_not_fit_the_plan_never_reach_the_loops():
    layer = Layer(1, 37, (19,))
    kernel, _ = planned([3, 3], layer, 8, torch.float32)
    for y, x in [((1, 19), (1, 37)), ((2, 18), (2, 37)), ((2, 19), (2, 36))]:
        with pytest.raises(AssertionError):
            kernel.add(torch.zeros(y), torch.zeros(x), layer)
