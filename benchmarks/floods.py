"""What each kind of flood from one tenant costs another, with no quota set.

The loud tenant has 16 clients, whose sizes go up to the default limits. A calm tenant sends single
requests to its LoRA at random moments. Its times to the first token are given as multiples of its
median beside a polite load. The growth is that of all the server's processes, without mapped files.
"""

import time
from itertools import cycle
from pathlib import Path
from random import Random
from statistics import median

from huggingface_hub import hf_hub_download

from adapter_server import Client
from adapter_server.bench.load import run_load
from adapter_server.bench.workload import Workload
from adapter_server.client.api import Connection
from benchmarks import adapters, page
from benchmarks.crowd.flood import flooding
from benchmarks.crowd.loud import KINDS, Loud
from benchmarks.crowd.memory import TARGET_MIB, used_mib, watching_memory
from benchmarks.servers import Ours
from tests.support.models import SMOLLM

_ADMIN = "benchmark-admin"
_CLIENTS, _CONTEXT, _PROBES, _MAX_RATIO = 16, 8192, 9, 3
# Each client repeats this many draws. A polite one needs more, or it would hit the prefix cache.
_DRAWS, _POLITE_DRAWS = 3, 50


def run() -> list[str]:
    dice, lora = Random(0), adapters.folder("lora-1")
    tokenizer = Path(hf_hub_download(SMOLLM, "tokenizer.json")).parent
    loud = Loud("loud/", _CONTEXT, lora, tokenizer, dice)
    with Ours("--admin-key", _ADMIN) as server, server.thawed():
        admin = Client(server.url, _ADMIN)
        keys = {name: admin.create_key(name, f"{name}/", "manage").key for name in ("loud", "calm")}
        admin.add_adapter("loud/lora", lora)
        admin.add_adapter("calm/lora", adapters.folder("lora-2"))
        calm = Connection(server.url, keys["calm"], "")

        def first_tokens_ms() -> list[float]:
            times = []
            for body in Workload(["calm/lora"], requests=_PROBES, new_tokens=1).bodies():
                time.sleep(dice.uniform(0.2, 0.6))
                times.append(run_load(calm, [body], 1).first_token_ms.median)
            return times

        def beside(kind: str) -> tuple[list[float], float]:
            draws = range(_POLITE_DRAWS if kind == "polite" else _DRAWS)
            clients = [[c for _ in draws for c in getattr(loud, kind)()] for _ in range(_CLIENTS)]
            with (
                watching_memory(server, used_mib(server)) as growth,
                flooding(server.url, keys["loud"], list(map(cycle, clients))) as outcomes,
            ):
                time.sleep(3)
                times = first_tokens_ms()
            assert not (failed := [each for each in outcomes if each[1] >= 500]), failed[0]
            print(
                kind, *(f"{each:.0f}" for each in times), f"{growth.most_mib:.0f} MiB", flush=True
            )
            # The next kind starts once the server has let go of this one.
            first_tokens_ms()
            return times, growth.most_mib

        first_tokens_ms()
        before, found = beside("polite")[0], {kind: beside(kind) for kind in KINDS}
        polite = median([*before, *beside("polite")[0]])
    rows = [
        [
            kind.replace("_", " "),
            f"{(ratio := median(times) / polite):.2f}",
            f"{max(times) / polite:.2f}",
            f"{grown:.0f}",
            page.verdict(ratio <= _MAX_RATIO and grown < TARGET_MIB),
        ]
        for kind, (times, grown) in found.items()
    ]
    headings = ["Flood of", "Median wait", "Longest wait", "Growth, MiB", "Result"]
    return [page.table(headings, rows), f"Beside the polite load, the median was {polite:.0f} ms."]
