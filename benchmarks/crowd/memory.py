"""Watches how far a server's processes grow together, and kills the server at a cap."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

TARGET_MIB, CAP_MIB = 400, 2048


@dataclass
class Growth:
    most_mib: float = 0


def used_mib(server: Any) -> float:
    """Without the files that are mapped, such as libraries, which processes share."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(server.process.pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess, OSError):
                total += _own_bytes(process)
    return total / 2**20


def _own_bytes(process: psutil.Process) -> int:
    """Sandboxes are forks that share pages. Counting those exactly is too slow for the others."""
    if "sandbox" in " ".join(process.cmdline()):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_Anon: +(\d+)", rollup)))
    return int((info := process.memory_info()).rss - info.shared)


@contextmanager
def watching_memory(server: Any, from_mib: float) -> Iterator[Growth]:
    growth, done = Growth(), threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            growth.most_mib = max(growth.most_mib, used_mib(server) - from_mib)
            if growth.most_mib > CAP_MIB:
                return server.kill()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield growth
    finally:
        done.set()
        thread.join()
