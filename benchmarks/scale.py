"""What many adapters cost: throughput, and the first token of one that is cold or evicted."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from adapter_server.bench.workload import Workload
from benchmarks import adapters, page
from benchmarks.duels import HEADINGS, duel
from benchmarks.servers import Ours

FEW, MANY, MANY_LORAS = adapters.FEW, 10_000, 200
_FAMILIES = {"soft20": ("soft prompts", MANY, 0.95), "lora": ("LoRAs", MANY_LORAS, 0.85)}
# A round's requests, and the new tokens of each.
Shape = tuple[int, int]
_SHAPES, _COLD_SHAPES = ((64, 4), (32, 32)), ((256, 4), (128, 32))
# For rounds of a single request.
_SHORT_ROUNDS = 60
Measure, Row = Callable[[Workload], float], list[str]


def run() -> list[str]:
    with Ours("--store", adapters.store(soft20=FEW, lora=FEW)) as few:
        for family in ("soft20", "lora"):
            few.use_once(adapters.names(family))

        with Ours("--store", adapters.store(soft20=MANY, lora=MANY_LORAS)) as many:
            many.use_once(adapters.names("soft20"))
            rows = [_first_token(many)]
            rows += [_against_few(few, "soft20", "from cold", many.rate, s) for s in _SHAPES]
            many.use_once(adapters.names("lora", MANY_LORAS)[::-1])
            rows += [_against_few(few, "lora", "once loaded", many.rate, s) for s in _SHAPES]
    return [page.table(["Case", *HEADINGS], rows)]


def cold_loras() -> list[str]:
    with Ours("--store", adapters.store(lora=FEW)) as few:
        few.use_once(adapters.names("lora"))
        loras = partial(_against_few, few, "lora")
        unused = loras("never used", partial(_from_cold, is_packed=False), _COLD_SHAPES[0])
        with Ours("--store", _lora_store()) as many:
            many.use_once(adapters.names("lora", MANY_LORAS))
        rows = [loras("from cold, with packed copies", _from_cold, s) for s in _COLD_SHAPES]
    return [page.table(["Case", *HEADINGS], [*rows, unused])]


def _against_few(few: Ours, family: str, state: str, many: Measure, shape: Shape) -> Row:
    title, count, target = _FAMILIES[family]
    ours, theirs = (_zipf(adapters.names(family, n), shape) for n in (count, FEW))
    found = duel(partial(many, ours), partial(few.rate, theirs), target)
    return [f"{count:,} {title} against {FEW}, {state}, {shape[1]} new tokens", *found.cells]


def _lora_store() -> Path:
    return adapters.store(lora=MANY_LORAS)


def _zipf(names: list[str], shape: Shape) -> Workload:
    return Workload(names, "zipf", shape[0], new_tokens=shape[1])


def _first_token(server: Ours) -> Row:
    unused = adapters.names("soft20", MANY)
    found = duel(
        lambda: server.first_token_ms(Workload([unused.pop()])),
        lambda: server.first_token_ms(Workload(unused[:1])),
        1.2,
        is_cost=True,
    )
    return ["First token of a cold soft prompt, against a loaded one", *found.cells]


def _from_cold(workload: Workload, *, is_packed: bool = True) -> float:
    """Each round has a new server, since a round leaves its LoRAs loaded."""
    if not is_packed:
        adapters.remove_packed_copies(_lora_store())
    with Ours("--store", _lora_store()) as server:
        server.rate(Workload(["base"], requests=32, new_tokens=4))
        return server.rate(workload)


def after_eviction() -> list[str]:
    def first_token_ms(model: str) -> float:
        with server.thawed():
            server.post("/pause?clear_cache=true")
            server.post("/resume")
        one = Workload([model], requests=1, new_tokens=1)
        return server.load(one.bodies(), 1).first_token_ms.median

    with Ours("--store", adapters.store(soft256=1)) as server:
        sides = [partial(first_token_ms, model) for model in ("soft256-0", "base")]
        for side in sides:
            side()
        found = duel(*sides, 1.2, _SHORT_ROUNDS, is_cost=True)
    times = [f"{geometric_mean(samples):.0f} ms" for samples in (found.ours, found.theirs)]
    return [page.table(["Soft prompt", "None", *HEADINGS], [[*times, *found.cells]])]
