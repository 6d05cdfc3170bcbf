"""From the command to a listening server, on a two-layer model, beside stock vLLM."""

from functools import partial
from tempfile import TemporaryDirectory

from benchmarks import page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours, Stock
from tests.support.models import save_tiny_model

_TARGET = 0.8


def run() -> list[str]:
    with TemporaryDirectory() as folder:
        model = save_tiny_model("llama", folder)

        def seconds(kind: type[Ours], *flags: str) -> float:
            with kind(*flags, model=model) as server:
                return server.start_seconds

        # Stock vLLM starts soonest without LoRA and without compiling.
        sides = {
            "ours": partial(seconds, Ours),
            "stock": partial(seconds, Stock, "--enforce-eager"),
        }
        for side in sides.values():
            side()  # The first start on a machine fills caches.
        times = alternate(sides, rounds=4, seconds_per_side=600)
    ratio = times.ratio("ours", "stock")
    headings = ["Our start, s", "Stock vLLM's, s", f"Ratio, at most {_TARGET}", "Result"]
    row = [f"{times['ours']:.1f}", f"{times['stock']:.1f}", f"{ratio:.2f}"]
    return [page.table(headings, [[*row, page.verdict(ratio <= _TARGET)]])]
