"""What one tenant's flood costs another, and what keys and usage cost everyone.

The loud tenant names 200 LoRAs in turn, and the workers have room for 32, so each of its requests
needs a load. The figure is a calm tenant's median time to the first token. For the cost of keys and
usage, two servers take turns at short base requests. Single rounds of that differ by a third.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from random import Random
from statistics import median

from adapter_server import Client
from adapter_server.bench.load import run_load
from adapter_server.bench.workload import Workload
from adapter_server.client.api import Connection
from benchmarks import adapters, page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours

_ADMIN = "benchmark-admin"
_COLD, _FLOODERS, _PROBES = 200, 32, 12


def run() -> list[str]:
    return [page.table(["Target", "Measured", "Result"], [flood(), overhead()])]


def flood() -> list[str]:
    """The flood names each LoRA in turn, and the workers have room for 32, so all are cold."""
    store, dice = adapters.store("loud/", lora=_COLD), Random(0)
    names = cycle(f"loud/{name}" for name in adapters.names("lora", _COLD))
    with adapters.scratch_copy(store) as copy:
        flags = ["--store", copy, "--admin-key", _ADMIN, "--max-cpu-loras", 32]
        with Ours(*flags) as server, server.thawed():
            admin = Client(server.url, _ADMIN)
            admin.add_adapter("quiet/lora", adapters.folder("lora-1"))
            loud, quiet = (
                Connection(server.url, admin.create_key(name, f"{name}/").key, "")
                for name in ("loud", "quiet")
            )
            answered: list[float] = []

            def probe() -> float:
                times = []
                for body in Workload(["quiet/lora"], requests=_PROBES, new_tokens=1).bodies():
                    time.sleep(dice.uniform(0.2, 0.6))
                    times.append(run_load(quiet, [body], 1).first_token_ms.median)
                return median(times)

            def flooded() -> float:
                with _flooding(loud, names, answered):
                    time.sleep(2)
                    return probe()

            probe()
            times = alternate({"alone": probe, "flooded": flooded}, seconds_per_side=70)
    ratio = times.ratio("flooded", "alone")
    measured = (
        f"{ratio:.2f} ({times['flooded']:.0f} ms against {times['alone']:.0f}), while the flood "
        f"got {median(answered):.1f} answers a second"
    )
    target = f"First token beside a flood over {_COLD} cold LoRAs, against alone: at most 2"
    return [target, measured, page.verdict(ratio <= 2)]


@contextmanager
def _flooding(server: Connection, names: Iterator[str], rates: list[float]) -> Iterator[None]:
    done, started = threading.Event(), time.monotonic()

    def client() -> int:
        for count in range(1000):
            if done.is_set():
                return count
            (body,) = Workload([next(names)], requests=1, new_tokens=4).bodies()
            assert not (result := run_load(server, [body], 1)).failures, result.failures
        raise AssertionError("the flood ran out")

    with ThreadPoolExecutor(_FLOODERS) as pool:
        clients = [pool.submit(client) for _ in range(_FLOODERS)]
        try:
            yield
        finally:
            done.set()
    rates.append(sum(each.result() for each in clients) / (time.monotonic() - started))


def overhead() -> list[str]:
    """Against a server with no keys, whose count of usage is taken out."""
    load = Workload(["base"], requests=64, prompt_tokens=8, new_tokens=4)
    with (
        Ours("--middleware", "benchmarks.unmetered.Unmetered") as plain,
        Ours("--admin-key", _ADMIN) as keyed,
    ):
        with keyed.thawed():
            keyed.key = Client(keyed.url, _ADMIN).create_key("a", "a/", max_running=1000).key
        for server in (plain, keyed):
            server.rate(replace(load, requests=128))
        sides = {"plain": lambda: plain.rate(load), "keyed": lambda: keyed.rate(load)}
        ratio = alternate(sides, rounds=40, seconds_per_side=100).ratio("keyed", "plain")
    target = "Throughput with a scoped key and usage, against neither: at least 0.98"
    return [target, f"{ratio:.3f}", page.verdict(ratio >= 0.98)]
