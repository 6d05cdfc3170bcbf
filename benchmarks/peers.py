"""Throughput with each kind of adapter, beside stock vLLM, llama.cpp and PEFT."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import torch

from adapter_cpu.linear.widened import needs_widening
from adapter_server.bench.workload import Workload
from benchmarks import adapters, llama_cpp, page
from benchmarks.duels import FEWEST_ROUNDS, HEADINGS, Rate, duel
from benchmarks.peft_peer import Peft
from benchmarks.rounds import alternate
from benchmarks.servers import Ours, Stock

_SHORT, _LONG, _SINGLE = "4 new tokens", "32 new tokens", "Single stream"
WORKLOADS = {
    _SHORT: Workload((), requests=32, new_tokens=4),
    _LONG: Workload((), requests=32),
    _SINGLE: Workload((), requests=2, concurrency=1),
}
_BATCHES = (_SHORT, _LONG)
_WARM_UP = Workload((), requests=adapters.FEW, prompt_tokens=2, new_tokens=2)
_FAMILIES = {
    "base": "Base model",
    "lora": "8 LoRAs",
    "soft100": "8 soft prompts of 100",
    "soft20": "8 soft prompts of 20",
}
_TRIALS = 3
# Our own cases lie so close to their targets that a few rounds may decide wrongly.
_CLOSE_ROUNDS = 12
_SOFT = ("soft100", "soft20")
Measure = Callable[[Workload], float]


class _Results:
    def __init__(self, ours: Ours) -> None:
        self._ours = ours
        self._rows: list[list[str]] = []
        self.rates: dict[str, dict[str, float]] = defaultdict(dict)

    def table(self) -> str:
        headings = ["Case", "Against", "Requests per second", *HEADINGS]
        return page.table(headings, self._rows)

    def against_our_base(self, family: str, target: float) -> None:
        for title in _BATCHES:
            base = partial(self._ours.rate, _of("base", WORKLOADS[title]))
            self._add(family, title, "our base", base, target, _CLOSE_ROUNDS)

    def against(
        self,
        family: str,
        titles: Iterable[str],
        peer: str,
        settings: Mapping[str, Measure],
        target: float,
    ) -> None:
        """A few trials pick the peer's quickest setting for each workload."""
        for measure in settings.values():
            measure(_of(family, _WARM_UP))
        for title in titles:
            rates = {
                name: partial(measure, _of(family, WORKLOADS[title]))
                for name, measure in settings.items()
            }
            trials = alternate(rates, _TRIALS, 5) if len(rates) > 1 else dict.fromkeys(rates, 0.0)
            best = max(trials, key=trials.__getitem__)
            rate = self._add(family, title, f"{peer}, {best}", rates[best], target, FEWEST_ROUNDS)
            self.rates[title][f"{_FAMILIES[family]}: {peer}"] = rate

    def _add(
        self, family: str, title: str, peer: str, theirs: Rate, target: float, fewest: int
    ) -> float:
        rate = partial(self._ours.rate, _of(family, WORKLOADS[title]))
        found = duel(rate, theirs, target, fewest)
        ours, other = geometric_mean(found.ours), geometric_mean(found.theirs)
        self.rates[title].setdefault(f"{_FAMILIES[family]}: Adapter Server", ours)
        case = f"{_FAMILIES[family]}, {title.lower()}"
        self._rows.append([case, peer, f"{ours:.2f} / {other:.2f}", *found.cells])
        print(*self._rows[-1], sep=" | ", flush=True)
        return other


@contextmanager
def _results() -> Iterator[_Results]:
    store = adapters.store(lora=adapters.FEW, soft100=adapters.FEW, soft20=adapters.FEW)
    with Ours("--store", store) as ours:
        for family in _FAMILIES:
            ours.rate(_of(family, _WARM_UP))
        yield _Results(ours)


def against_our_base() -> list[str]:
    with _results() as results:
        for family, target in (("lora", 0.93), *((soft, 0.97) for soft in _SOFT)):
            results.against_our_base(family, target)
    return [results.table()]


def against_stock() -> list[str]:
    loras = [f"{name}={adapters.folder(name)}" for name in adapters.names("lora")]
    with_loras = ["--enable-lora", "--max-loras", len(loras), "--lora-modules", *loras]
    dtype = quicker_dtype()
    # OpenMP's own count, and our default.
    spinning = {dtype: [{"GOMP_SPINCOUNT": "300000"}], f"{dtype}, short spins": [{}]}
    with _results() as results:
        with _started(lambda env: Stock("--dtype", dtype, env=env), spinning) as servers:
            results.against("base", [_SINGLE], "stock vLLM", _rates(servers), 1.3)
            results.against("base", _BATCHES, "stock vLLM", _rates(servers), 1.05)
        with Stock("--dtype", dtype, *with_loras) as server:
            results.against("lora", _BATCHES, "stock vLLM", {dtype: server.rate}, 3)
        results.against("lora", _BATCHES, "PEFT", {dtype: Peft(dtype).rate}, 1)
    panels = {title: results.rates[title] for title in _BATCHES}
    return [results.table(), page.bars("peers", panels, "requests per second")]


def against_prompt_embeds() -> list[str]:
    dtype = quicker_dtype()
    peft = Peft(dtype)

    def rate(server: Ours, workload: Workload) -> float:
        bodies = [peft.as_prompt_embeds(body) for body in workload.bodies()]
        return server.load(bodies, workload.concurrency).requests_per_second

    start = partial(Stock, "--dtype", dtype, "--enable-prompt-embeds")
    blocks = {f"{dtype}, blocks of {size}": ("--block-size", size) for size in (32, 128)}
    with _results() as results, _started(start, blocks) as servers:
        settings = {name: partial(rate, server) for name, server in servers.items()}
        for family in _SOFT:
            results.against(family, _BATCHES, "`prompt_embeds`", settings, 1.05)
    return [results.table()]


def against_llama_cpp() -> list[str]:
    with _results() as results:
        for family, titles in (("base", WORKLOADS), ("lora", [_SHORT])):
            loras = adapters.names("lora") if family == "lora" else ()
            with _started(partial(llama_cpp.LlamaCpp, loras=loras), llama_cpp.SETTINGS) as servers:
                results.against(family, titles, llama_cpp.title(), _rates(servers), 1)
    return [results.table()]


def quicker_dtype() -> str:
    """For vLLM and PEFT."""
    is_slow = not torch.cuda.is_available() and needs_widening(torch.bfloat16)
    return "float32" if is_slow else "bfloat16"


@contextmanager
def _started(
    start: Callable[..., Ours], settings: Mapping[str, Iterable[object]]
) -> Iterator[dict[str, Ours]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(start(*flags)) for name, flags in settings.items()}


def _rates(servers: Mapping[str, Ours]) -> dict[str, Measure]:
    return {name: server.rate for name, server in servers.items()}


def _of(family: str, workload: Workload) -> Workload:
    return replace(workload, models=["base"] if family == "base" else adapters.names(family))
