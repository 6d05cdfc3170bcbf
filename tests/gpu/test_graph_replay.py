"""The overlay and the scales in a CUDA graph. They need torch and a GPU, but no vLLM."""

import random

import pytest
import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Step
from prompt_adapter.soft.overlay import Overlay
from tests.support import scaling
from tests.support.holders import segment

pytestmark = pytest.mark.gpu
WIDTH, TOKENS, LENGTH = 256, 96, 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_replay_sees_changing_slots_and_nothing_waits_for_the_gpu(dtype):
    torch.manual_seed(0)
    prompts = {f"p{number}": torch.randn(LENGTH, WIDTH) for number in range(7)}
    overlay = Overlay(torch.zeros(2, LENGTH, WIDTH, dtype=dtype, device="cuda"))
    for digest, rows in prompts.items():
        overlay.load(digest, {"prompt_embeddings": rows})

    text = torch.randn(TOKENS, WIDTH).to("cuda", dtype)
    inputs_embeds, graph = text.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = inputs_embeds * 2

    choose, steps = random.Random(0), []
    torch.cuda.set_sync_debug_mode("error")
    try:
        # The GPU falls behind, so every copy below is still queued when its slot is reassigned.
        torch.cuda._sleep(10**9)
        for _ in range(50):
            digests = choose.sample(sorted(prompts), 5)
            spans = [
                segment(Kind.SOFT_PROMPT, digest, at * 19, LENGTH - at, at)
                for at, digest in enumerate(digests)
            ]
            inputs_embeds.copy_(text)
            overlay.apply(Step(spans, None, inputs_embeds))
            graph.replay()
            steps.append((spans, doubled.clone()))
    finally:
        torch.cuda.set_sync_debug_mode("default")

    for spans, actual in steps:
        expected = text.cpu()
        for span in spans:
            rows = prompts[span.stamps[Kind.SOFT_PROMPT].digest][span.computed :]
            expected[span.rows.start : span.rows.stop] = rows
        assert torch.equal(actual.cpu(), expected * 2)


def test_a_replay_sees_each_steps_scales():
    block = scaling.ScaledBlock("cuda", is_eager=False)
    x, graph = torch.randn(scaling.TOKENS, scaling.WIDTH, device="cuda"), torch.cuda.CUDAGraph()
    block(x)
    with torch.cuda.graph(graph):
        y = block(x)
    results = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for ids in scaling.MAPPINGS:
            block.scaling.plan(ids)
            graph.replay()
            results.append(y.clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for ids, result in zip(scaling.MAPPINGS, results, strict=True):
        torch.testing.assert_close(result, block.expected(x, ids), atol=1e-3, rtol=1e-3)
