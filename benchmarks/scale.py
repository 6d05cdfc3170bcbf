"""What a large store costs: start-up, memory, throughput and a cold adapter's first token."""

import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean

import psutil

from adapter_commons.store.folder import open_store
from adapter_server.bench.workload import Workload
from adapter_server.lifecycle.registry import Registry
from benchmarks import adapters, page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours
from tests.support.models import SMOLLM

FEW, SOME, MANY, MANY_LORAS = adapters.FEW, 1000, 10_000, 200


def run() -> list[str]:
    stores = {
        FEW: adapters.store(soft20=FEW, lora=FEW),
        SOME: adapters.store(soft20=SOME, lora=FEW),
        MANY: adapters.store(soft20=MANY, lora=MANY_LORAS),
    }
    starts: dict[int, list[float]] = defaultdict(list)
    for count, store in stores.items():
        with Ours("--store", store) as server:
            starts[count].append(server.start_seconds)
    with ExitStack() as stack:
        servers = {}
        for count in reversed(stores):
            servers[count] = stack.enter_context(Ours("--store", stores[count]))
            starts[count].append(servers[count].start_seconds)
        listing = alternate({count: partial(_list_ms, servers[count]) for count in stores})
        memory = {n: psutil.Process(servers[n].process.pid).memory_info().rss / 1e6 for n in stores}
        traffic = _traffic(servers[FEW], servers[MANY])
    reading = alternate({count: partial(_read_ms, store) for count, store in stores.items()})
    start = {count: mean(seconds) for count, seconds in starts.items()}

    slower, larger = start[MANY] / start[FEW], memory[MANY] - memory[FEW]
    targets = [
        *traffic,
        [
            "Start-up with 10,000 against 8: at most 1.1",
            f"{slower:.2f}",
            page.verdict(slower <= 1.1),
        ],
        ["API process: at most 200 MB more", f"{larger:.0f} MB", page.verdict(larger <= 200)],
    ]
    figures = {
        "Start-up, s": start,
        "of which one read of the catalog, ms": reading,
        "`GET /v1/models`, ms": listing,
        "API process after that, MB": memory,
    }
    rows = [[name, *(f"{values[n]:.1f}" for n in stores)] for name, values in figures.items()]
    return [
        page.table(["Target", "Measured", "Result"], targets),
        page.table(["Stored soft prompts", *(f"{count:,}" for count in stores)], rows),
    ]


def _traffic(few: Ours, many: Ours) -> list[list[str]]:
    def zipf(family: str, count: int, new_tokens: int) -> float:
        def side(server: Ours, stored: int) -> partial[float]:
            requests = 96 if new_tokens == 4 else 32
            names = adapters.names(family, stored)
            return partial(server.rate, Workload(names, "zipf", requests, new_tokens=new_tokens))

        rates = alternate({FEW: side(few, FEW), count: side(many, count)}, seconds_per_side=35)
        return rates.ratio(count, FEW)

    def row(target: str, least: float, family: str, count: int) -> list[str]:
        ratios = [zipf(family, count, new_tokens) for new_tokens in (4, 32)]
        measured = "{:.2f} with 4 new tokens, {:.2f} with 32".format(*ratios)
        return [f"{target}: at least {least}", measured, page.verdict(min(ratios) >= least)]

    for server in (few, many):
        server.use_once(adapters.names("soft20"))
    unused = adapters.names("soft20", MANY)
    cold = alternate(
        {
            "cold": lambda: many.first_token_ms(Workload([unused.pop()])),
            "warm": lambda: many.first_token_ms(Workload(unused[:1])),
        },
        rounds=31,
    )
    later = cold["cold"] / cold["warm"]
    rows = [
        row("10,000 soft prompts against 8, from a cold start", 0.95, "soft20", MANY),
        [
            "A cold soft prompt's first token against a warm one's: at most 1.2",
            f"{later:.2f}",
            page.verdict(later <= 1.2),
        ],
    ]
    few.use_once(adapters.names("lora"))
    rows.append(row("200 LoRAs against 8, from a cold start", 0.8, "lora", MANY_LORAS))
    many.use_once(adapters.names("lora", MANY_LORAS)[::-1])
    return [*rows, row("The same once each has been used", 0.8, "lora", MANY_LORAS)]


def _list_ms(server: Ours) -> float:
    with server.thawed():
        started = time.perf_counter()
        server.http.get("/v1/models").raise_for_status()
        return (time.perf_counter() - started) * 1000


def _read_ms(store: Path) -> float:
    with open_store(store, SMOLLM, 1) as opened:
        started = time.perf_counter()
        Registry(()).apply(opened.catalog.changes()[1])
        return (time.perf_counter() - started) * 1000
