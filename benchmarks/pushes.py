"""What a trainer's push of a new LoRA costs, beside stock vLLM, and what 500 of them leave.

Each push is a new LoRA of rank 64 on all linear layers, and the durable one is a `PUT` with `warm`.
A stream's loss is how much later its tokens come during a push than at their earlier pace.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from safetensors.torch import load_file, save_file

from adapter_server.bench.workload import Workload
from benchmarks import adapters, page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours, Stock
from tests.support.loads import load, unload
from tests.support.models import save_tiny_model
from tests.support.server import ONE_PROCESS, Server, wait_until
from tests.support.zoo import Zoo

_WEIGHTS, _PUSHES = "adapter_model.safetensors", 500
_numbers = count(1)
Push = Callable[[Server, str, Path], None]


def run() -> list[str]:
    return [page.table(["Target", "Measured", "Result"], [*beside_stock(), *many()])]


@contextmanager
def _next_version(source: Path) -> Iterator[tuple[str, Path]]:
    """Other weights under a new name, as a trainer has just saved them."""
    number, tensors = next(_numbers), load_file(source / _WEIGHTS)
    with TemporaryDirectory(dir=source.parent) as folder:
        shutil.copy(source / "adapter_config.json", folder)
        save_file({k: t * (1 + number / 2**15) for k, t in tensors.items()}, Path(folder, _WEIGHTS))
        yield f"policy-v{number}", Path(folder)


def _load(server: Server, name: str, folder: Path) -> None:
    load(server, name, folder).raise_for_status()


def _store(server: Server, name: str, folder: Path) -> None:
    body = {"source": str(folder), "warm": True}
    server.http.put(f"/v1/adapters/{name}", json=body).raise_for_status()


def _first_token_ms(server: Server, name: str, folder: Path, push: Push) -> float:
    (body,) = Workload([name], requests=1, new_tokens=1).bodies()
    started = time.perf_counter()
    push(server, name, folder)
    server.http.post("/v1/completions", json=body).raise_for_status()
    return 1000 * (time.perf_counter() - started)


def _lost_ms(server: Server, name: str, folder: Path, push: Push) -> float:
    """How much later a base stream's tokens come during a push than at its pace before."""
    (body,) = Workload(["base"], requests=1, new_tokens=1000).bodies()
    arrivals, pushing = [], None
    with (
        ThreadPoolExecutor(1) as pool,
        server.http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        for _ in filter(None, reply.iter_lines()):
            arrivals.append(time.perf_counter())
            if pushing and pushing.done():
                break
            if len(arrivals) == 16:
                pushing = pool.submit(push, server, name, folder)
    pushing.result()
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    return 1000 * (sum(gaps[15:]) - median(gaps[:15]) * len(gaps[15:]))


def beside_stock() -> list[list[str]]:
    source, lora = adapters.folder("rank64-0"), ["--enable-lora", "--max-lora-rank", 64]

    def side(measure: Callable[..., float], server: Ours, push: Push) -> float:
        with _next_version(source) as (name, folder), server.thawed():
            result = measure(server, name, folder, push)
            if push is _store:
                server.http.delete(f"/v1/adapters/{name}").raise_for_status()
            else:
                unload(server, name).raise_for_status()
            # Ours frees the files a little later, which must not fall into the next sample.
            time.sleep(2.5 * (server is ours))
        return result

    with (
        Ours("--transient-loads", "--adapter-roots", source.parent) as ours,
        Stock(*lora, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as stock,
    ):
        sides = {"stock": (stock, _load), "transient": (ours, _load), "durable": (ours, _store)}
        for each in sides.values():
            side(_first_token_ms, *each)
        first, lost = (
            alternate({name: partial(side, measure, *sides[name]) for name in sides}, 7, 40)
            for measure in (_first_token_ms, _lost_ms)
        )
    rows = []
    for what, times, name, most in (
        ("From a transient push to its first token", first, "transient", 1),
        ("From a durable push to its first token", first, "durable", 2),
        ("Time that a stream loses to a transient push", lost, "transient", 2),
        ("Time that a stream loses to a durable push", lost, "durable", 2),
    ):
        ratio = times.ratio(name, "stock")
        measured = f"{ratio:.2f} ({times[name]:.0f} ms against {times['stock']:.0f})"
        rows.append(
            [f"{what}: at most {most} times stock's", measured, page.verdict(ratio <= most)]
        )
    return rows


def many() -> list[list[str]]:
    """As TRL does it, on a two-layer model: five versions stay loaded."""
    with TemporaryDirectory() as scratch:
        zoo = Zoo(save_tiny_model("llama", Path(scratch, "model")), Path(scratch))
        source, store = zoo.save_lora("first", r=64), Path(scratch, "store")
        flags = [*zoo.flags(), "--transient-loads", "--adapter-roots", scratch, "--store", store]
        with Server(
            [*flags, "--kv-cache-memory-bytes", "8M"], ONE_PROCESS, show_log=False
        ) as server:
            names: list[str] = []

            def after(pushes: int) -> tuple[float, float]:
                for _ in range(pushes):
                    with _next_version(source) as (name, folder), server.paused():
                        _load(server, name, folder)
                    server.complete(name, [5, 6, 7], max_tokens=1)
                    names.append(name)
                    if len(names) > 5:
                        unload(server, names.pop(0)).raise_for_status()
                wait_until(lambda: server.metric("adapter_server_loaded_adapters") == 5)
                main = psutil.Process(server.process.pid)
                memory = sum(p.memory_info().rss for p in (main, *main.children(recursive=True)))
                return memory / 1e6, sum(file.stat().st_size for file in store.rglob("*")) / 1e6

            before, later = after(100), after(_PUSHES)
    return [
        [
            f"{what} after {_PUSHES} more pushes: within 5%",
            f"{now:.1f} MB, from {then:.1f}",
            page.verdict(now <= 1.05 * then),
        ]
        for what, then, now in zip(("Memory", "Disk"), before, later, strict=True)
    ]
