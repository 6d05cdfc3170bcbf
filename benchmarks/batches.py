"""`run-batch`: its speed with many adapters, and its memory with many rows."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from adapter_server.bench.workload import Workload
from benchmarks import adapters, page
from benchmarks.duels import HEADINGS, duel
from benchmarks.servers import Ours
from tests.support.models import save_tiny_model

_LORAS, _ROWS = 200, 1000
_FEW_ROWS, _MANY_ROWS, _FLAT = 10_000, 100_000, 1.1


def speed() -> list[str]:
    """Each round has a new server, so that every adapter is loaded during the batch."""
    names, store = adapters.names("lora", _LORAS), adapters.store(lora=_LORAS)
    with Ours("--store", store) as server:
        server.use_once(names)

    def rate(models: list[str]) -> float:
        workload = Workload(models, requests=_ROWS, prompt_tokens=32, new_tokens=8)
        with Ours("--store", adapters.store(lora=_LORAS)) as server:
            server.rate(Workload(["base"], requests=32, new_tokens=4))
            return _ROWS / _run(server, workload)[0]

    found = duel(lambda: rate(names), lambda: rate(names[:1]), 0.9)
    case = f"{_ROWS:,} rows for {_LORAS} LoRAs in turn, from cold, against one LoRA"
    return [page.table(["Case", *HEADINGS], [[case, *found.cells]])]


def memory() -> list[str]:
    with TemporaryDirectory() as scratch, Ours(model=save_tiny_model("llama", scratch)) as server:
        few, many = (
            _run(server, Workload(["base"], requests=rows, prompt_tokens=16, new_tokens=1))[1:]
            for rows in (_FEW_ROWS, _MANY_ROWS)
        )
    rows = [
        [name, f"{a >> 20} MiB", f"{b >> 20} MiB", f"{b / a:.2f}", page.verdict(b / a <= _FLAT)]
        for name, a, b in zip(("`run-batch`", "The server"), few, many, strict=True)
    ]
    headings = ["Peak memory of", f"{_FEW_ROWS:,} rows", f"{_MANY_ROWS:,} rows", "Ratio"]
    return [page.table([*headings, f"At most {_FLAT}"], rows)]


def _run(server: Ours, workload: Workload) -> tuple[float, int, int]:
    """The command's seconds and its peak memory, and that of the server's API process."""
    with TemporaryDirectory() as scratch, server.thawed():
        source, target = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
        with source.open("w") as file:
            for at, body in enumerate(workload.bodies()):
                del body["stream"], body["stream_options"]
                row = {"custom_id": str(at), "url": "/v1/completions", "body": body}
                print(json.dumps(row), file=file)
        command = [sys.executable, "-m", "adapter_server", "run-batch", "--url", server.url]
        started, peaks = time.monotonic(), [0, 0]
        with subprocess.Popen([*command, "-i", source, "-o", target]) as batch:
            watched = [psutil.Process(each.pid) for each in (batch, server.process)]
            while batch.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    now = [each.memory_info().rss for each in watched]
                    peaks = list(map(max, peaks, now))
                time.sleep(0.1)
        seconds = time.monotonic() - started
        with target.open() as results:
            assert sum(json.loads(line)["error"] is None for line in results) == workload.requests
    return seconds, peaks[0], peaks[1]
