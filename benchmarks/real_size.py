"""Speed on a model of 1B's shape: shared contexts, and against stock vLLM, llama.cpp and our base.

Each round is as short as its case allows. Beside the wall time, a row has the CPU time that the
engine's processes took for each step.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean

from adapter_server.bench.workload import Workload
from benchmarks import adapters, llama_cpp, page
from benchmarks.duels import HEADINGS, duel
from benchmarks.large_model import large_model
from benchmarks.peers import quicker_dtype
from benchmarks.rounds import alternate
from benchmarks.servers import Ours, Stock
from tests.support.activated import INVOCATION

_CONTEXT, _CHECKS, _ANSWERS, _ANSWER_TOKENS = 2048, 5, 10, 16
_BATCH, _LONG, _SINGLE = "16 requests of 32 + 32 tokens", "One prompt of 2,048", "A single stream"
_WORKLOADS = {
    _BATCH: Workload(["base"], requests=16),
    _LONG: Workload(["base"], requests=1, prompt_tokens=_CONTEXT, new_tokens=1),
    _SINGLE: Workload(["base"], requests=1),
}
_WARM_UP = Workload(["base"], requests=adapters.FEW, prompt_tokens=8, new_tokens=2)


@dataclass
class _Side:
    """`prepare` does what a round needs beforehand, and returns the work that is timed."""

    server: Ours
    prepare: Callable[[], Callable[[], object]]
    cpu_seconds: float = 0
    steps: float = 0

    def rate(self) -> float:
        work, is_vllm = self.prepare(), not isinstance(self.server, llama_cpp.LlamaCpp)
        before = self.server.engine_use() if is_vllm else None
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
        if before:
            after = self.server.engine_use()
            self.cpu_seconds += after[0] - before[0]
            self.steps += after[1] - before[1]
        return 1 / seconds

    @property
    def step_ms(self) -> str:
        return f"{1000 * self.cpu_seconds / self.steps:.0f}" if self.steps else "n/a"


def _loading(server: Ours, workload: Workload) -> _Side:
    return _Side(server, lambda: partial(server.load, workload.bodies(), workload.concurrency))


def _row(case: str, ours: _Side, theirs: _Side, target: float) -> list[str]:
    found = duel(ours.rate, theirs.rate, target)
    seconds = (f"{1 / geometric_mean(rates):.2f}" for rates in (found.ours, found.theirs))
    return [case, " / ".join(seconds), f"{ours.step_ms} / {theirs.step_ms}", *found.cells]


def _far_row(case: str, ours: _Side, theirs: _Side, target: float) -> list[str]:
    """For a side that takes minutes, and so runs few rounds."""
    rates = alternate({"ours": ours.rate, "theirs": theirs.rate}, seconds_per_side=60)
    seconds = " / ".join(f"{1 / rate:.2f}" for rate in rates.values())
    ratio = rates["ours"] / rates["theirs"]
    cells = (f"{ratio:.0f}", f"{target:g}", page.verdict(ratio >= target))
    return [case, seconds, f"{ours.step_ms} / {theirs.step_ms}", *cells]


def _table(rows: list[list[str]]) -> list[str]:
    return [page.table(["Case", "Seconds", "Engine's CPU time per step, ms", *HEADINGS], rows)]


@contextmanager
def _ours() -> Iterator[Ours]:
    store = adapters.store("", large_model(), lora=adapters.FEW, activated=_CHECKS)
    with Ours("--store", store, model=large_model()) as ours:
        for models in (["base"], adapters.names("lora"), adapters.names("activated", _CHECKS)):
            ours.rate(replace(_WARM_UP, models=models))
        yield ours


def shared_context() -> list[str]:
    """Before each round, the base model reads the context. Questions and answers are new."""
    (reading,) = _WORKLOADS[_LONG].bodies()

    def read_context() -> list[int]:
        ours.load([reading], 1)
        return reading["prompt"]

    def checks(family: str) -> Callable[[], object]:
        """Each asks a question of 16 tokens, and gets an answer of one."""
        models, context = adapters.names(family, _CHECKS), read_context()
        bodies = Workload(models, requests=_CHECKS, prompt_tokens=13, new_tokens=1).bodies()
        # Or plain LoRAs would find their own blocks of an earlier round.
        salt = {"cache_salt": uuid.uuid4().hex} if family == "lora" else {}
        for body in bodies:
            body |= {"prompt": [*context, *INVOCATION, *body["prompt"]], **salt}
        return partial(ours.load, bodies, _CHECKS)

    def ranking(**fields: int) -> Callable[[], object]:
        answers = Workload(["base"], requests=_ANSWERS, prompt_tokens=_ANSWER_TOKENS).bodies()
        context = read_context()
        prompts = [context + answer["prompt"] for answer in answers]

        def score() -> None:
            with ours.thawed():
                body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
                ours.post("/v1/completions", **body, **fields)

        return score

    with _ours() as ours:
        activated, plain = (_Side(ours, partial(checks, each)) for each in ("activated", "lora"))
        ends, whole = _Side(ours, partial(ranking, score_from=_CONTEXT)), _Side(ours, ranking)
        cases = [
            ("Five activated LoRAs, against five plain ones", activated, plain, 15),
            ("Ten answers with `score_from`, against without", ends, whole, 6),
        ]
        return _table([_far_row(*case) for case in cases])


def against_stock() -> list[str]:
    targets = {_BATCH: 1.2, _LONG: 1.1, _SINGLE: 1.7}
    with _ours() as ours, Stock("--dtype", quicker_dtype(), model=large_model()) as stock:
        stock.rate(_WARM_UP)
        rows = []
        for case, workload in _WORKLOADS.items():
            # Stock vLLM prepares its kernels for each new shape.
            stock.rate(workload)
            sides = (_loading(server, workload) for server in (ours, stock))
            rows.append(_row(case, *sides, targets[case]))
    return _table(rows)


def against_our_base() -> list[str]:
    with _ours() as ours:
        rows = []
        for case, workload in _WORKLOADS.items():
            adapted = _loading(ours, replace(workload, models=adapters.names("lora")))
            rows.append(_row(case, adapted, _loading(ours, workload), 0.95))
    return _table(rows)


def against_llama_cpp() -> list[str]:
    """A few trials pick whether llama.cpp runs with flash attention."""
    start, stream = partial(llama_cpp.LlamaCpp, model=large_model()), _WORKLOADS[_SINGLE]
    with _ours() as ours, start("--flash-attn", "on") as on, start("--flash-attn", "off") as off:
        trials = alternate({server: partial(server.rate, stream) for server in (on, off)}, 3)
        peer = _loading(max(trials, key=trials.__getitem__), stream)
        case = f"{_SINGLE}, against {llama_cpp.title()}"
        return _table([_row(case, _loading(ours, stream), peer, 1)])
