"""What DoRA costs beside LoRA, and what a saved head costs the other requests of its batch.

The DoRAs have the LoRAs' rank and layers. For the head, one base request runs beside one LoRA, with
and without a saved `lm_head`. The difference is compared with one product of two rows with a head.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

import torch

from adapter_server.bench.workload import Workload
from benchmarks import adapters, page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours

_DORA_TARGET = 0.95


def run() -> list[str]:
    loras, doras, headed = adapters.names("lora"), adapters.names("dora"), "headed-0"
    given = [f"{name}={adapters.folder(name)}" for name in (*loras, *doras, headed)]
    rows = []
    with Ours("--lora-modules", *given) as server:
        server.use_once([*loras, *doras, headed])
        for new_tokens in (4, 32):
            sides = {
                family: partial(server.rate, Workload(names, requests=32, new_tokens=new_tokens))
                for family, names in (("LoRA", loras), ("DoRA", doras))
            }
            ratio = alternate(sides, rounds=10, seconds_per_side=45).ratio("DoRA", "LoRA")
            target = f"8 DoRAs, {new_tokens} new tokens: at least {_DORA_TARGET} of 8 LoRAs"
            rows.append([target, f"{ratio:.2f}", page.verdict(ratio >= _DORA_TARGET)])

        def step_ms(model: str) -> float:
            """Of a batch in which it runs beside one base request."""
            workload = Workload([model, "base"], requests=2, prompt_tokens=4, new_tokens=24)
            return server.load(workload.bodies(), 2).per_token_ms.median

        sides = {"plain": partial(step_ms, loras[0]), "headed": partial(step_ms, headed)}
        times = alternate({**sides, "product": _head_product()}, rounds=20, seconds_per_side=25)
    added = times["plain"] * (times.ratio("headed", "plain") - 1)
    measured = (
        f"{added:.1f} ms on a step of {times['plain']:.0f}; a product takes {times['product']:.1f}"
    )
    target = "A saved head: at most one more head product in each step"
    rows.append([target, measured, page.verdict(added <= times["product"])])
    return [page.table(["Target", "Measured", "Result"], rows)]


def _head_product() -> Callable[[], float]:
    """For two rows. It takes several heads in turn, since a step leaves none in the CPU's cache."""
    base = adapters.base_model()
    heads = [torch.randn(base.vocabulary, base.embedding_width).to(base.dtype) for _ in range(8)]
    hidden = torch.randn(2, base.embedding_width).to(base.dtype)

    def milliseconds() -> float:
        started = time.perf_counter()
        for head in islice(cycle(heads), 16):
            torch.nn.functional.linear(hidden, head)
        return (time.perf_counter() - started) * 1000 / 16

    return milliseconds
