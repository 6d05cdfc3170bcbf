"""Throughput with each kind of adapter, beside stock vLLM and PEFT."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from adapter_server.bench.workload import Workload
from benchmarks import adapters, page
from benchmarks.peft_peer import Peft
from benchmarks.rounds import Medians, alternate
from benchmarks.servers import Ours, Stock

WORKLOADS = {
    "4 new tokens": Workload((), requests=32, new_tokens=4),
    "32 new tokens": Workload((), requests=32),
    "512-token prompts": Workload((), requests=4, prompt_tokens=512, new_tokens=4),
    "Single stream": Workload((), requests=2, concurrency=1),
}
# The targets are for these.
_MAIN = list(WORKLOADS)[:2]
_OURS, _STOCK, _PEFT = "Adapter Server", "stock vLLM", "PEFT"
_EMBEDS = ("prompt_embeds", "prompt_embeds, block 32")
_FAMILIES = {
    "base": "Base model",
    "lora": "8 LoRAs",
    "soft100": "8 soft prompts of 100",
    "soft20": "8 soft prompts of 20",
}
# A family, and who serves it.
Side = tuple[str, str]


def run() -> list[str]:
    with ExitStack() as stack:
        sides, rates = _start(stack), {}
        for side, measure in sides.items():
            measure(_of(side, Workload((), requests=adapters.FEW, prompt_tokens=2, new_tokens=2)))
        for title, workload in WORKLOADS.items():
            runs = {side: partial(measure, _of(side, workload)) for side, measure in sides.items()}
            rates[title] = alternate(runs)
    return _report(rates)


def _report(rates: dict[str, Medians[Side]]) -> list[str]:
    shares = {
        title: {side: by_side.ratio(side, ("base", _OURS)) for side in by_side}
        for title, by_side in rates.items()
    }
    rows = [
        [
            _FAMILIES[side[0]],
            side[1],
            *(f"{rates[t][side]:.2f} ({shares[t][side]:.2f})" for t in rates),
        ]
        for side in rates[_MAIN[0]]
    ]
    panels = {
        title: {
            f"{_FAMILIES[family]}: {who}": share for (family, who), share in shares[title].items()
        }
        for title in _MAIN
    }
    return [
        page.table(["Target", *_MAIN, "Result"], _targets([rates[title] for title in _MAIN])),
        page.bars("peers", panels, "share of our base throughput"),
        "Requests per second, and in brackets the share of our base throughput:",
        page.table(["Case", "Served by", *rates], rows),
    ]


def _start(stack: ExitStack) -> dict[Side, Callable[[Workload], float]]:
    peft = Peft()
    loras = [f"{name}={adapters.folder(name)}" for name in adapters.names("lora")]
    store = adapters.store(lora=adapters.FEW, soft100=adapters.FEW, soft20=adapters.FEW)
    ours, plain, with_lora, *with_embeds = (
        stack.enter_context(kind(*flags))
        for kind, *flags in [
            (Ours, "--store", store),
            (Stock,),
            (Stock, "--enable-lora", "--max-loras", len(loras), "--lora-modules", *loras),
            (Stock, "--enable-prompt-embeds"),
            (Stock, "--enable-prompt-embeds", "--block-size", 32),
        ]
    )

    def by_peft(workload: Workload) -> float:
        return peft.requests_per_second(workload.bodies(), workload.concurrency)

    def by_embeds(server: Stock, workload: Workload) -> float:
        bodies = [peft.as_prompt_embeds(body) for body in workload.bodies()]
        return server.load(bodies, workload.concurrency).requests_per_second

    sides = {("base", _OURS): ours.rate, ("base", _STOCK): plain.rate, ("lora", _OURS): ours.rate}
    sides |= {("lora", _STOCK): with_lora.rate, ("lora", _PEFT): by_peft}
    for family in ("soft100", "soft20"):
        sides[family, _OURS] = ours.rate
        for who, server in zip(_EMBEDS, with_embeds, strict=True):
            sides[family, who] = partial(by_embeds, server)
        sides[family, _PEFT] = by_peft
    return sides


def _of(side: Side, workload: Workload) -> Workload:
    return replace(workload, models=["base"] if side[0] == "base" else adapters.names(side[0]))


def _targets(rates: list[Medians[Side]]) -> list[list[str]]:
    def row(family: str, least: float, what: str, *others: Side) -> list[str]:
        ratios = [min(rate.ratio((family, _OURS), other) for other in others) for rate in rates]
        target = f"{_FAMILIES[family]}: at least {least:g} times {what}"
        return [target, *(f"{ratio:.2f}" for ratio in ratios), page.verdict(min(ratios) >= least)]

    embeds = "the better `prompt_embeds`"
    return [
        row("lora", 0.75, "our base", ("base", _OURS)),
        row("lora", 3, _STOCK, ("lora", _STOCK)),
        row("soft100", 0.85, "our base", ("base", _OURS)),
        row("soft100", 1, embeds, *(("soft100", who) for who in _EMBEDS)),
        row("soft20", 1, embeds, *(("soft20", who) for who in _EMBEDS)),
        row("base", 0.97, "stock vLLM without LoRA", ("base", _STOCK)),
    ]
