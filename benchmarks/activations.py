"""What stopping early saves, and whether calls leave memory behind.

It asks over HTTP for the hidden states of a 256-token prompt, as safetensors. The memory is that
of all the server's processes, after some calls to warm up.
"""

import time
from functools import partial

import psutil

from benchmarks import page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours
from tests.support.parity import random_tokens

TOKENS, CALLS, WARM_UP_CALLS = 256, 500, 50


def run() -> list[str]:
    with Ours() as server, server.thawed():

        def milliseconds(layer: int, outputs: list[str], tokens: int = TOKENS) -> float:
            body = {"prompt": random_tokens(0, tokens), "layers": [layer], "outputs": outputs}
            started = time.perf_counter()
            reply = server.http.post("/v1/activations", json={**body, "format": "safetensors"})
            reply.raise_for_status()
            return (time.perf_counter() - started) * 1000

        def megabytes_after(calls: int) -> float:
            for call in range(calls):
                milliseconds(
                    1, ["hidden_states", "attention_weights"], TOKENS - call % WARM_UP_CALLS
                )
            main = psutil.Process(server.process.pid)
            return sum(p.memory_info().rss for p in (main, *main.children(recursive=True))) / 1e6

        before, after = megabytes_after(WARM_UP_CALLS), megabytes_after(CALLS)
        times = alternate({n: partial(milliseconds, n - 1, ["hidden_states"]) for n in (2, 30)})
    share, growth = times[2] / times[30], after / before - 1
    rows = [
        [
            "2 of 30 layers take at most 0.2 of the time",
            f"{share:.2f} ({times[2]:.0f} of {times[30]:.0f} ms)",
            page.verdict(share <= 0.2),
        ],
        [
            f"Memory grows at most 2% over {CALLS} calls",
            f"{growth:.1%} (from {before:.0f} MB)",
            page.verdict(growth <= 0.02),
        ],
    ]
    return [page.table(["Target", "Measured", "Result"], rows)]
