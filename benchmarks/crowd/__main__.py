"""`python -m benchmarks.crowd`: exits with 1, and prints a small case, if any request fails."""

import argparse
import json
import sys
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.crowd.requests import Request
from benchmarks.crowd.rounds import (
    CROWD,
    ENV,
    FLAGS,
    Failure,
    add_models,
    is_alive,
    judge,
    requests_for,
)
from benchmarks.crowd.shrink import shrink
from tests.support.hostile import hostile_adapters
from tests.support.models import ARCHITECTURES, save_tiny_model
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.saved import add_saved_parts
from tests.support.server import Server
from tests.support.zoo import NGRAM, standard_zoo


class _Subject:
    """The server under test. It is started again when a case has killed it."""

    def __init__(self, args: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
        model = save_tiny_model(args.architecture, folder / "model")
        self._zoo = standard_zoo(model, folder, prefixes=args.architecture != "gemma2")
        self._hostile = hostile_adapters(model, folder)
        if "prefix" not in self._zoo.prompts:
            del self._hostile["hot-prefix"]
        add_saved_parts(self._zoo)
        self._flags = [*self._zoo.flags(), *FLAGS, "--enforce-eager"]
        self._flags += NGRAM if args.speculation else []
        self._env = ENV | (rig_environment(args.rig) if args.rig else {})
        self._running = stack.enter_context(ExitStack())
        self._start()

    def _start(self) -> None:
        self._running.close()
        self.server = self._running.enter_context(Server(self._flags, self._env, show_log=False))
        self.server.http.timeout = 120
        self.models = add_models(self.server, self._zoo, self._hostile)

    def judge(self, crowd: Sequence[Request], salt: str, counts: Counter[str]) -> list[Failure]:
        if not is_alive(self.server):
            self._start()
        return judge(self.server, crowd, salt, counts)


def _report(subject: _Subject, crowd: list[Request], failure: Failure, *, shrinks: bool) -> None:
    def fails(smaller: Sequence[Request]) -> bool:
        found = subject.judge(smaller, uuid.uuid4().hex, Counter())
        return any(other.kind == failure.kind for other in found)

    print(f"FAILED ({failure.kind}): {failure.detail}")
    case = crowd if failure.kind == "died" else [failure.request]
    if shrinks:
        case = shrink(case if fails(case) else crowd, fails)
    for request in case:
        print(f"    {request.route} {json.dumps(request.body)[:1500]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--architecture", choices=ARCHITECTURES[:6], default="llama")
    parser.add_argument("--rig", choices=VERSIONS, help="run that vLLM's V2 runner")
    parser.add_argument("--speculation", action="store_true", help="with n-gram drafts")
    parser.add_argument("--keep-going", action="store_true", help="list failures, unshrunk")
    args = parser.parse_args()
    counts: Counter[str] = Counter()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        subject, started = _Subject(args, Path(folder), stack), time.monotonic()
        requests = requests_for(subject.server, subject.models, args.seed)
        for done in range(0, args.requests, CROWD):
            if done and not done % 5000:
                print(f"{done} requests in {time.monotonic() - started:.0f} s", flush=True)
            crowd = [requests.draw() for _ in range(CROWD)]
            failures = subject.judge(crowd, "crowd", counts)
            counts["failures"] += len(failures)
            for failure in failures if args.keep_going else failures[:1]:
                _report(subject, crowd, failure, shrinks=not args.keep_going)
            if failures and not args.keep_going:
                break
        if is_alive(subject.server):
            counts["preemptions"] = int(subject.server.metric("vllm:num_preemptions_total"))
    print(f"In {time.monotonic() - started:.0f} s: {dict(sorted(counts.items()))}")
    sys.exit(bool(counts["failures"]))


if __name__ == "__main__":
    main()
