"""Time to the first token behind a long prefix, and behind as much uncached text."""

from adapter_server.bench.workload import Workload
from benchmarks import adapters, page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours


def run() -> list[str]:
    behind_prefix = Workload(adapters.names("prefix", 1))
    behind_text = Workload(["base"], prompt_tokens=adapters.PREFIX_TOKENS + Workload.prompt_tokens)
    with Ours("--store", adapters.store(prefix=1)) as server:
        server.use_once(behind_prefix.models)
        times = alternate(
            {
                "prefix": lambda: server.first_token_ms(behind_prefix),
                "text": lambda: server.first_token_ms(behind_text),
            }
        )
    sooner = times["text"] / times["prefix"]
    row = [f"{times['prefix']:.0f} ms", f"{times['text']:.0f} ms", f"{sooner:.1f}"]
    headings = ["Prefix", "Text", "Times sooner", "Target: 10"]
    return [page.table(headings, [[*row, page.verdict(sooner >= 10)]])]
