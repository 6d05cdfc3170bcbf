"""`apply` on a file of 1,000 adapters that the server has already."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save_file

from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE
from benchmarks import adapters, page
from benchmarks.servers import Ours

_COUNT = 1000


def run() -> list[str]:
    model = adapters.folder("qv-0")
    tensors = load_file(model / WEIGHTS_FILE)
    with TemporaryDirectory(dir=adapters.WORK) as scratch:
        top, lines = Path(scratch), ["adapters:"]
        for at in range(_COUNT):
            (folder := top / f"runs/{at}").mkdir(parents=True)
            shutil.copy(model / CONFIG_FILE, folder)
            save_file({k: t * (1 + at / 2**15) for k, t in tensors.items()}, folder / WEIGHTS_FILE)
            lines.append(f"  team/a{at}: {{source: runs/{at}, labels: {{eval: '0.9'}}}}")
        (top / "adapters.yaml").write_text("\n".join(lines))
        with Ours("--store", top / "store") as server, server.thawed():

            def seconds(cache: str, says: str) -> float:
                command = [sys.executable, "-m", "adapter_server", "apply", "--url", server.url]
                env, started = os.environ | {"XDG_CACHE_HOME": str(top / cache)}, time.monotonic()
                said = subprocess.check_output([*command, "-f", top / "adapters.yaml"], env=env)
                assert says in said.decode().splitlines()[-1]
                return time.monotonic() - started

            same = f"{_COUNT} unchanged"
            cases = {
                "The first, which uploads all": seconds("one", f"{_COUNT} added"),
                "Nothing has changed, on a new machine": seconds("other", same),
                "Nothing has changed, and the hashes are remembered": seconds("other", same),
            }
    size = (model / WEIGHTS_FILE).stat().st_size / 1e6
    first = next(iter(cases.values()))
    rows = [[case, f"{took:.1f}", f"{took / first:.3f}"] for case, took in cases.items()]
    heading = f"A run on {_COUNT:,} LoRAs of {size:.1f} MB"
    return [page.table([heading, "Seconds", "Against the first"], rows)]
