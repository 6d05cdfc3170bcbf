"""Two replicas of a two-layer model on a shared store: warm hits, and how fast a change spreads."""

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import page
from tests.support.models import save_tiny_model
from tests.support.ray_cluster import RayCluster
from tests.support.server import Server
from tests.support.services import S3, Postgres
from tests.support.zoo import Zoo

_ADAPTERS, _ROOM, _CLIENTS, _WARM_UP, _REQUESTS, _CHANGES = 48, 24, 4, 200, 600, 10
_NAMES = [f"lora-{at}" for at in range(_ADAPTERS)]
_MIXES = {"Uniform": [1] * _ADAPTERS, "Zipf": [1 / n for n in range(1, _ADAPTERS + 1)]}
_LOADS = "adapter_server_load_seconds_count"


def run() -> list[str]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        postgres, s3 = stack.enter_context(Postgres()), stack.enter_context(S3())
        zoo = Zoo(save_tiny_model("llama", scratch / "model"), scratch)
        settings = {"model": zoo.model, "served-model-name": "base", "dtype": "float32"}
        settings |= {"catalog": postgres.new_database(), "store": s3.new_prefix()}
        settings |= {"max-loras": _CLIENTS, "max-cpu-loras": _ROOM, "kv-cache-memory-bytes": "64M"}
        env = {**s3.env, "XDG_CACHE_HOME": str(scratch), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        with RayCluster(settings, env, show_log=False) as ray:
            for name in _NAMES:
                ray.add(name, zoo.save_lora(name))
            affinity = _warm_hits([ray])
        flags = [f"--{key}={value}" for key, value in settings.items()]
        plain = [stack.enter_context(Server(flags, env, show_log=False)) for _ in range(2)]
        in_turn = _warm_hits(plain)
        slowest, usual = _spread(*plain, scratch)
    rows = [[mix, f"{affinity[mix]:.2f}", f"{in_turn[mix]:.2f}"] for mix in _MIXES]
    spread = [f"{usual:.2f} s", f"{slowest:.2f} s", page.verdict(slowest <= 2)]
    return [
        page.table(["Warm-hit rate", "Ray Serve, with affinity", "Round robin"], rows),
        page.table(
            ["A change reaches the other replica: median", "Slowest", "Target: 2 s"], [spread]
        ),
    ]


def _warm_hits(servers: Sequence[Server]) -> dict[str, float]:
    """The share of requests that cause no load. The servers take them in turn."""

    def send(models: list[str]) -> float:
        def one(at: int) -> None:
            servers[at % len(servers)].complete(models[at], [5, 6, 7], max_tokens=2)

        with ThreadPoolExecutor(_CLIENTS) as pool:
            list(pool.map(one, range(len(models))))
        return sum(server.metric(_LOADS) for server in servers)

    rates = {}
    for mix, weights in _MIXES.items():
        models = random.Random(mix).choices(_NAMES, weights, k=_WARM_UP + _REQUESTS)
        before = send(models[:_WARM_UP])
        rates[mix] = 1 - (send(models[_WARM_UP:]) - before) / _REQUESTS
    return rates


def _spread(writer: Server, reader: Server, folders: Path) -> tuple[float, float]:
    """From a change's acknowledgement to the first reply of the other replica that shows it."""

    def answered_by() -> str | None:
        body = {"model": "live", "prompt": [5], "max_tokens": 1}
        return reader.http.post("/v1/completions", json=body).headers.get("X-Adapter-Versions")

    def timed(change: Callable[[], object]) -> float:
        before = answered_by()
        time.sleep(random.random() / 2)
        change()
        started = time.monotonic()
        while answered_by() == before and time.monotonic() < started + 30:
            time.sleep(0.01)
        return time.monotonic() - started

    times = []
    for _ in range(_CHANGES):
        writer.add("live", folders / _NAMES[0])
        times.append(timed(partial(writer.add, "live", folders / _NAMES[1])))
        times.append(timed(partial(writer.post, "/v1/adapters/live/rollback")))
        times.append(timed(partial(writer.http.delete, "/v1/adapters/live")))
    return max(times), median(times)
