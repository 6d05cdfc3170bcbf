"""Scales follow each step's adapters, also inside one compiled graph."""

import pytest
import torch

from tests.support.scaling import MAPPINGS, TOKENS, WIDTH, ScaledBlock


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "compiled"])
def test_each_token_gets_its_adapters_vectors(is_eager):
    block, graphs = ScaledBlock("cpu", is_eager=is_eager), []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    # As in vLLM, which traces a model once and drops all guards.
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(block, backend=backend, fullgraph=True, options=options)
    run = block if is_eager else compiled
    for ids in MAPPINGS:
        x = torch.randn(min(len(ids) + 2, TOKENS), WIDTH)
        torch._dynamo.mark_dynamic(x, 0)
        block.scaling.plan(ids)
        torch.testing.assert_close(run(x), block.expected(x, ids))
    assert len(graphs) == int(not is_eager)


def test_a_cpu_sets_nothing_aside_for_a_layer_that_no_adapter_scales():
    block = ScaledBlock("cpu", is_eager=True)
    unused = type(block.scaled)(block.scaling, WIDTH, 0, torch.float32)
    block.scaling.plan([1, 2])
    x = torch.randn(2, WIDTH)
    assert unused.run(lambda x, _: x, x) is x
    assert unused.scale.values.numel() == 0
