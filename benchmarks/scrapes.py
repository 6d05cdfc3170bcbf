"""What an endpoint picker's scrapes cost a server with 10,000 adapters."""

import http.client
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count, takewhile

import psutil

from adapter_server.bench.load import run_load
from adapter_server.bench.workload import Workload
from adapter_server.client.api import Connection
from benchmarks import adapters, page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours

_STORED, _USED, _INTERVAL, _IDLE_SECONDS = 10_000, 256, 0.05, 20
# By this many scrapes, the server knows the client for a rapid one.
_UNTIL_RAPID = 25


def run() -> list[str]:
    names = adapters.names("soft20", _USED)
    load = Workload(names, requests=32, prompt_tokens=8, new_tokens=8)
    with Ours("--store", adapters.store(soft20=_STORED)) as server:
        server.use_once(names)

        def rate(is_scraped: bool) -> float:
            with server.thawed(), _scraping(server, is_on=is_scraped):
                return run_load(
                    Connection(server.url, None, ""), load.bodies(), 32
                ).requests_per_second

        sides = {"quiet": lambda: rate(False), "scraped": lambda: rate(True)}
        ratio = alternate(sides, rounds=24, seconds_per_side=120).ratio("scraped", "quiet")
        with server.thawed():
            idle = _cpu_share(server)
            with _scraping(server, is_on=True):
                share = _cpu_share(server) - idle
    target = "Throughput while scraped every 50 ms, against none: at least 0.98"
    measured = f"{ratio:.3f}. The scrapes take {share:.1%} of one core"
    return [
        page.table(
            ["Target", "Measured", "Result"], [[target, measured, page.verdict(ratio >= 0.98)]]
        )
    ]


def _cpu_share(server: Ours) -> float:
    return psutil.Process(server.process.pid).cpu_percent(_IDLE_SECONDS) / 100


@contextmanager
def _scraping(server: Ours, *, is_on: bool) -> Iterator[None]:
    """With the lightest client at hand, since a real picker runs on another machine."""
    done, is_known = threading.Event(), threading.Event()

    def scrape() -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", server.http.base_url.port)) as line:
            for number in takewhile(lambda _: is_on and not done.wait(_INTERVAL), count()):
                line.request("GET", "/metrics")
                assert b"vllm:lora_requests_info{" in line.getresponse().read()
                if number == _UNTIL_RAPID:
                    is_known.set()

    with ThreadPoolExecutor(1) as pool:
        scraping = pool.submit(scrape)
        try:
            assert not is_on or is_known.wait(60)
            yield
        finally:
            done.set()
    scraping.result()
