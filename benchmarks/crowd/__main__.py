"""`python -m benchmarks.crowd`: exits with 1, and prints a small case, if any request fails."""

import argparse
import json
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.crowd.memory import TARGET_MIB, used_mib, watching_memory
from benchmarks.crowd.requests import Request
from benchmarks.crowd.rounds import CROWD, ENV, FLAGS, QUIET, Failure, Noise, Rounds
from benchmarks.crowd.shrink import shrink
from benchmarks.crowd.tenants import ADMIN_KEY
from tests.support.drafts import draft_flags
from tests.support.hostile import hostile_adapters
from tests.support.models import ARCHITECTURES, save_tiny_model
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.saved import add_saved_parts
from tests.support.server import Server
from tests.support.vision import WITH_IMAGES, save_vision_model
from tests.support.zoo import NGRAM, standard_zoo

# Of each four rounds, one has a loud tenant, and one the same tenant with a polite load.
_LOUD_EVERY = 4
# The server's memory is measured from here on, once it has loaded its adapters and compiled.
_WARM_ROUNDS = 10
_MAX_WAIT_RATIO = 3
_DRAFTS = ("ngram", "draft_model", "eagle", "eagle3", "medusa")


class _Subject:
    """The server under test. It is started again when a case has killed it."""

    def __init__(self, args: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
        if args.architecture in WITH_IMAGES:
            # Each LoRA on all linear layers then has a trained tower.
            model = save_vision_model(args.architecture, folder / "model")
        else:
            model = save_tiny_model(args.architecture, folder / "model")
        self._zoo = standard_zoo(model, folder, prefixes=args.architecture != "gemma2")
        self._hostile = hostile_adapters(model, folder)
        if "prefix" not in self._zoo.prompts:
            del self._hostile["hot-prefix"]
        if args.architecture not in WITH_IMAGES:
            add_saved_parts(self._zoo)
        self._flags = [*self._zoo.flags(), *FLAGS, "--enforce-eager"]
        # Its two kinds of layer each need blocks of their own.
        self._flags += ["--num-gpu-blocks-override", 24] if args.architecture == "gemma3" else []
        if args.speculation == "ngram":
            self._flags += NGRAM
        elif args.speculation:
            self._flags += draft_flags(args.speculation, model, folder / "draft")
        self._env = ENV | (rig_environment(args.rig) if args.rig else {})
        self._running, self._seed = stack.enter_context(ExitStack()), args.seed
        self._start()

    def _start(self) -> None:
        self._running.close()
        server = Server(self._flags, self._env, ADMIN_KEY, show_log=False)
        self.server = self._running.enter_context(server)
        self.server.http.timeout = 120
        self.rounds = Rounds(self.server, self._zoo, self._hostile, self._seed)

    def judge(self, crowd: Sequence[Request], salt: str, noise: Noise) -> list[Failure]:
        if not self.rounds.is_alive():
            self._start()
        return self.rounds.judge(crowd, salt, noise)


def _report(
    subject: _Subject, crowd: list[Request], noise: Noise, failure: Failure, *, shrinks: bool
) -> None:
    def fails(smaller: Sequence[Request]) -> bool:
        found = subject.judge(smaller, uuid.uuid4().hex, noise)
        return any(other.kind == failure.kind for other in found)

    print(f"FAILED ({failure.kind}, beside {noise[0]} noise): {failure.detail}", flush=True)
    case = {"died": crowd, "loud 5xx": []}.get(failure.kind, [failure.request])
    if shrinks and case:
        case = shrink(case if fails(case) else crowd, fails)
    for request in case:
        print(f"    {request.tenant} {request.route} {json.dumps(request.body)[:1500]}", flush=True)


def _run(subject: _Subject, args: argparse.Namespace) -> int:
    """Returns the number of failures."""
    rounds, failed, started = subject.rounds, 0, time.monotonic()
    warm_mib, most_mib = None, 0.0
    for _ in range(0, args.start, CROWD):
        rounds.draw()
    for number, done in enumerate(range(args.start, args.requests, CROWD)):
        if done and not done % 5000:
            print(f"{done} requests in {time.monotonic() - started:.0f} s", flush=True)
        if number == _WARM_ROUNDS:
            warm_mib = used_mib(subject.server)
        crowd, turn, noise = rounds.draw(), number % _LOUD_EVERY, QUIET
        if warm_mib and turn < 2:
            noise = rounds.tenants.noise(None if turn else "polite")
        with watching_memory(subject.server, warm_mib or used_mib(subject.server)) as growth:
            failures = subject.judge(crowd, "crowd", noise)
        if growth.most_mib > max(most_mib, TARGET_MIB):
            print(f"FAILED (memory, beside {noise[0]} noise): {growth.most_mib:.0f} MiB more")
        failed, most_mib = failed + len(failures), max(most_mib, growth.most_mib)
        for failure in failures if args.keep_going else failures[:1]:
            _report(subject, crowd, noise, failure, shrinks=not args.keep_going)
        if failures and not args.keep_going:
            break
    if subject.rounds.is_alive():
        rounds.counts["preemptions"] = int(subject.server.metric("vllm:num_preemptions_total"))
    print(f"In {time.monotonic() - started:.0f} s: {dict(sorted(rounds.counts.items()))}")
    print(f"The server grew by at most {most_mib:.0f} MiB.")
    return failed + (most_mib > TARGET_MIB) + _late_kinds(rounds.waits)


def _late_kinds(waits: dict[str, list[float]]) -> int:
    """How many kinds of noise made a calm tenant wait too long."""
    late = 0
    for kind, seconds in sorted(waits.items()):
        ratio = median(seconds) / median(waits["polite"])
        late += (is_late := ratio > _MAX_WAIT_RATIO)
        print(
            f"{'FAILED (waits): ' * is_late}beside {kind} noise, a calm tenant waited {ratio:.2f} "
            f"times as long as beside a polite load, and {max(seconds) * 1000:.0f} ms at most"
        )
    return late


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--start", type=int, default=0, help="skip this many of the requests")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--architecture", choices=[*ARCHITECTURES[:6], "gemma3"], default="llama")
    parser.add_argument("--rig", choices=VERSIONS, help="run that vLLM's V2 runner")
    parser.add_argument("--speculation", nargs="?", const="ngram", choices=_DRAFTS)
    parser.add_argument("--keep-going", action="store_true", help="list failures, unshrunk")
    args = parser.parse_args()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        sys.exit(bool(_run(_Subject(args, Path(folder), stack), args)))


if __name__ == "__main__":
    main()
