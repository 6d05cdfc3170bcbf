"""Our CPU defaults against their alternatives, and our own cost beside stock vLLM."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from benchmarks import adapters, page
from benchmarks.peers import WORKLOADS
from benchmarks.rounds import Medians, alternate
from benchmarks.servers import Ours, Stock

_FLOAT32 = ("--dtype", "float32")
# A row, the one that it is compared with, and its server.
_ROWS = {
    "Our defaults": (None, Ours, (), {}),
    "A core kept for the front end": (
        "Our defaults",
        Ours,
        (),
        {"VLLM_CPU_NUM_OF_RESERVED_CPU": "1"},
    ),
    "Compiled: `--no-enable-lora`": ("Our defaults", Ours, ("--no-enable-lora",), {}),
    "Stock vLLM in float32, compiled": (None, Stock, _FLOAT32, {}),
    "Our defaults in float32": ("Stock vLLM in float32, compiled", Ours, _FLOAT32, {}),
}


def run() -> list[str]:
    if torch.cuda.is_available():
        return ["These settings concern CPUs only."]
    titles = ["4 new tokens", "32 new tokens", "Single stream"]
    with ExitStack() as stack:
        servers = {
            row: stack.enter_context(kind(*flags, env=env))
            for row, (_, kind, flags, env) in _ROWS.items()
        }
        for server in servers.values():
            server.use_once(["base"] * adapters.FEW)
        rates = [
            alternate({row: partial(server.rate, workload) for row, server in servers.items()})
            for workload in (replace(WORKLOADS[title], models=["base"]) for title in titles)
        ]

    def cell(rate: Medians[str], row: str) -> str:
        other = _ROWS[row][0]
        return f"{rate[row]:.2f}" + (f" ({rate.ratio(row, other):.2f})" if other else "")

    rows = [[row, *(cell(rate, row) for rate in rates)] for row in servers]
    return [page.table(["Base requests per second", *titles], rows)]
