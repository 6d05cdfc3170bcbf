"""The flags and the output of `bench`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

from adapter_commons.errors import NotFoundError, RequestError, quote
from adapter_server.bench.load import Result, run_load
from adapter_server.bench.workload import MIXES, Workload
from adapter_server.client.api import Connection
from adapter_server.client.commands import add_inference_key_flags, add_url_flag
from adapter_server.client.sending import concurrency
from adapter_server.startup.flags import positive
from adapter_server.terminal import console, new_table, say

_MAX_PROMPT_TOKENS = 10**8
_SIZES = {
    "requests": "how many to send",
    "concurrency": "how many run at a time",
    "prompt_tokens": "random tokens in each prompt",
    "new_tokens": "tokens that each request generates",
}


def add_bench_command(commands: Any) -> None:
    """`commands` is what `add_subparsers` returned."""
    does = "measure a running server's throughput and latency"
    bench: ArgumentParser = commands.add_parser("bench", help=does, description=does)
    bench.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="values for `model`, or patterns such as 'sql-*' (all that the server lists)",
    )
    bench.add_argument(
        "--mix", choices=MIXES, default=MIXES[0], help="in turn, or the n-th with weight 1/n"
    )
    for name, meaning in _SIZES.items():
        default = getattr(Workload, name)
        flag, meaning = "--" + name.replace("_", "-"), f"{meaning} ({default})"
        kind = concurrency if name == "concurrency" else positive
        bench.add_argument(flag, type=kind, default=default, metavar="N", help=meaning)
    bench.add_argument("--seed", type=int, help="repeats the prompts, which may then be cached")
    add_url_flag(bench)
    add_inference_key_flags(bench)
    bench.add_argument("--json", action="store_true", help="print the result as JSON")
    bench.set_defaults(run=_bench)


def _bench(args: Namespace) -> None:
    if args.requests * args.prompt_tokens > _MAX_PROMPT_TOKENS:
        raise RequestError(f"the prompts have over {_MAX_PROMPT_TOKENS} tokens; send fewer")
    server = Connection(args.url, args.key, "--key")
    listed = [card["id"] for card in server.call("GET", "/v1/models")["data"]]
    models = [model for pattern in args.models or ["*"] for model in _matching(pattern, listed)]
    sizes = {name: getattr(args, name) for name in _SIZES}
    workload = Workload(models, args.mix, seed=args.seed, **sizes)
    result = run_load(server, workload.bodies(), workload.concurrency)
    if args.json:
        print(json.dumps(asdict(result), indent=2))
    else:
        _show(workload, result)
    if result.failures:
        sys.exit(1)


def _matching(pattern: str, listed: list[str]) -> list[str]:
    if "*" not in pattern:
        return [pattern]
    if models := [name for name in listed if fnmatchcase(name, pattern)]:
        return models
    raise NotFoundError(f"no model matches {quote(pattern)}; `adapter-server list` shows the names")


def _show(workload: Workload, result: Result) -> None:
    say(
        f"{result.answered} of {workload.requests} requests answered in {result.seconds:.1f} s "
        f"(models: {len(workload.models)}, mix: {workload.mix}, concurrency: "
        f"{workload.concurrency})\nThroughput: {result.requests_per_second:.2f} requests/s, "
        f"{result.tokens_per_second:.1f} new tokens/s"
    )
    table = new_table("ms", "median", "p99")
    for name, spread in (
        ("to first token", result.first_token_ms),
        ("per token", result.per_token_ms),
    ):
        if spread:
            table.add_row(name, f"{spread.median:.1f}", f"{spread.p99:.1f}")
    console.print(table)
    for reason, count in result.failures.items():
        say(f"{count} failed: {reason}", "red")
