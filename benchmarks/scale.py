"""What many adapters cost: throughput, and the first token of one that is cold or evicted."""

from functools import partial
from statistics import geometric_mean

from adapter_server.bench.workload import Workload
from benchmarks import adapters, page
from benchmarks.duels import HEADINGS, duel
from benchmarks.servers import Ours

FEW, MANY, MANY_LORAS = adapters.FEW, 10_000, 200


def run() -> list[str]:
    stores = adapters.store(soft20=FEW, lora=FEW), adapters.store(soft20=MANY, lora=MANY_LORAS)
    with Ours("--store", stores[0]) as few, Ours("--store", stores[1]) as many:

        def zipf(case: str, family: str, count: int, *terms: float) -> list[list[str]]:
            rows = []
            for requests, new_tokens in ((64, 4), (32, 32)):
                sides = (
                    partial(server.rate, Workload(names, "zipf", requests, new_tokens=new_tokens))
                    for server, names in (
                        (many, adapters.names(family, count)),
                        (few, adapters.names(family)),
                    )
                )
                rows.append([f"{case}, {new_tokens} new tokens", *duel(*sides, *terms).cells])
            return rows

        for server in (few, many):
            server.use_once(adapters.names("soft20"))
        few.use_once(adapters.names("lora"))
        unused = adapters.names("soft20", MANY)
        cold = duel(
            lambda: many.first_token_ms(Workload([unused.pop()])),
            lambda: many.first_token_ms(Workload(unused[:1])),
            1.2,
            is_cost=True,
        )
        rows = [["First token of a cold soft prompt, against a loaded one", *cold.cells]]
        rows += zipf("10,000 soft prompts against 8, from cold", "soft20", MANY, 0.95)
        # More rounds would leave none cold.
        rows += zipf("200 LoRAs against 8, from cold", "lora", MANY_LORAS, 0.85, 0)
        many.use_once(adapters.names("lora", MANY_LORAS)[::-1])
        rows += zipf("200 LoRAs against 8, once loaded", "lora", MANY_LORAS, 0.85)
    return [page.table(["Case", *HEADINGS], rows)]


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
        found = duel(*sides, 1.2, is_cost=True)
    times = [f"{geometric_mean(samples):.0f} ms" for samples in (found.ours, found.theirs)]
    return [page.table(["Soft prompt", "None", *HEADINGS], [[*times, *found.cells]])]
