"""A tenant's traffic over many adapters on four slots, with releases, removes, aborts and kills.

Every answer is compared with PEFT's for the version that its header names, and that version must
have been current or in a split at some moment of the request. Usage must count every request but
those that a kill may lose. Then adapters are added, used and removed in cycles, and resident memory
is compared before and after.

    python -m benchmarks.soak

It starts its own server on loopback, on a two-layer model, and exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from operator import length_hint
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from adapter_server import Client, RefusalError, UnreachableError
from adapter_server.tenants.ledger import WRITE_SECONDS
from tests.support.models import save_tiny_model
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.server import Server, read_choice, wait_until
from tests.support.zoo import Zoo

CLIENTS = 16
SLOTS = 4
MEMORY_GROWTH_TARGET = 0.05
WARM_UP_CYCLES = 50
ADMIN_KEY = "soak-admin"
ACTIONS = (*["replace", "stage", "split"] * 2, "promote", "alias", "retire", "rollback", "remove")
# The versions that answer a bare name. There are none while it is removed.
State = frozenset[int]


class Soak:
    def __init__(self, folder: Path, adapters: int) -> None:
        self.random = random.Random(0)
        self.zoo = Zoo(save_tiny_model("llama", folder / "llama"), folder)
        self.flags = [*self.zoo.flags(), "--dtype", "float32", "--store", folder / "store"]
        self.flags += ["--admin-key", ADMIN_KEY]
        for flag in ("--max-loras", "--max-prompt-adapters"):
            self.flags += [flag, SLOTS]
        for flag in ("--max-cpu-loras", "--max-cpu-prompt-adapters"):
            self.flags += [flag, 4 * SLOTS]
        self.names = [f"t/{kind}-{n}" for n in range(adapters // 2) for kind in ("lora", "prompt")]
        self.counts: Counter[str] = Counter()
        # Each `name@version` that the server reported, and the zoo's name for its weights.
        self.weights: dict[str, str] = {}
        # Each name's acknowledged states in order.
        self.history: dict[str, list[State]] = {name: [State()] for name in self.names}
        # What each name's last acknowledged change left, as its reply described it.
        self.described: dict[str, dict[str, Any]] = {}
        self.key = ""
        # When each request that reached the engine ended.
        self.ended: list[float] = []
        # The name and weights of a change that is under way, or that a kill cut off.
        self.changing: tuple[str, str] | None = None
        self.answers: list[tuple[str, list[int], dict[str, Any]]] = []
        # For each reply: per name, the span of its history that may answer, and what did.
        self.observed: list[list[tuple[str, slice, int | None]]] = []
        self.killing = False

    def new_weights(self, name: str) -> tuple[str, Path]:
        weights = f"w{len(self.zoo.loras) + len(self.zoo.prompts)}"
        if "lora" in name:
            self.zoo.add_lora(weights, r=self.random.choice([2, 8]))
            return weights, self.zoo.loras[weights]
        self.zoo.add_prompt(weights, self.random.choice([5, 40, 70]))
        return weights, self.zoo.prompts[weights]

    def change(self, server: Server, name: str, action: str) -> None:
        client, before = Client(server.url, ADMIN_KEY), self.described.get(name)
        weights, folder = (
            self.new_weights(name) if action in ("add", "replace", "stage") else ("", None)
        )
        kept = [version["version"] for version in before["versions"]] if before else [0]
        one, other = self.random.choices(kept, k=2)
        updates = {
            "promote": {"current": one},
            "alias": {"aliases": {"pinned": one}},
            "split": {"traffic": {one: 100} if one == other else {one: 70, other: 30}},
        }
        self.changing, same = (name, weights), {"if_match": before and before["etag"]}
        try:
            if weights:
                added = client.add_adapter(
                    name, folder, activate=action != "stage", warm=action == "stage", **same
                )
                self.weights[f"{name}@{added.added_version}"] = weights
            elif action in updates:
                client.update_adapter(name, **updates[action], **same)
            elif action == "rollback":
                client.rollback_adapter(name, **same)
            else:
                client.remove_adapter(f"{name}@{one}" if action == "retire" else name, **same)
        except RefusalError as error:
            # There may be nothing to roll back to, a version in service cannot be retired, and a
            # name may have all the staged versions that it can.
            if (action, error.status) not in (("rollback", 400), ("retire", 409), ("stage", 409)):
                raise
            action = f"{action}, rightly refused"
        self.note(name, None if action == "remove" else client.get_adapter(name).model_dump())
        self.changing = None
        self.counts[action] += 1

    def note(self, name: str, info: dict[str, Any] | None) -> None:
        self.described.pop(name, None)
        self.described |= {name: info} if info else {}
        state = State(info["traffic"] or [info["version"]]) if info else State()
        self.history.setdefault(name, [State()]).append(state)

    def check_nothing_was_lost(self, server: Server) -> None:
        """Only the change that a kill cut off may have come on top, with one event."""
        client = Client(server.url, ADMIN_KEY)
        found = {adapter.name: adapter.model_dump() for adapter in client.list_adapters()}
        cut_off, weights = self.changing or ("", "")
        self.counts["lost"] += 0
        for name in self.history:
            before, now = self.described.get(name), found.get(name)
            if _release(now) == _release(before):
                continue
            last = client.list_events(name, limit=1, order="desc")[0]
            followed = (last.before or {}).get("current") == (before and before["version"])
            self.counts["lost"] += name != cut_off or not followed
            if weights and now:
                self.weights.setdefault(f"{name}@{now['versions'][-1]['version']}", weights)
            self.note(name, now)
        self.changing = None

    def miscounted(self, server: Server) -> int:
        billed = sum(row.requests for row in Client(server.url, self.key).list_usage())
        self.counts["missing from usage"] = max(len(self.ended) - billed, 0)
        surplus = billed - len(self.ended) - self.counts["cut off by a kill"]
        return max(
            surplus, self.counts["missing from usage"] - self.counts["ended just before a kill"], 0
        )

    def observe(self, began: dict[str, int], header: str | None) -> None:
        """`header` is None for a 404. A change that is under way may already show."""
        answered = dict(part.split("@") for part in header.split("+")) if header else {}
        pending = self.changing[0] if self.changing else None
        self.observed.append(
            [
                (
                    name,
                    slice(first, len(self.history[name]) + (name == pending)),
                    int(answered[name]) if header else None,
                )
                for name, first in began.items()
            ]
        )

    def stale_replies(self) -> int:
        """Replies from a state that was not current at any moment of the request."""
        stale = 0
        for parts in self.observed:
            fresh = [
                any(
                    version in state if version else not state for state in self.history[name][span]
                )
                for name, span, version in parts
            ]
            # One removed name explains a pair's 404.
            stale += not (any(fresh) if parts[0][2] is None else all(fresh))
        return stale

    async def ask(self, http: httpx.AsyncClient) -> None:
        picked = self.random.choices(self.names, [1 / (n + 5) for n in range(len(self.names))], k=2)
        pair = ("lora" in picked[0]) != ("lora" in picked[1]) and self.random.random() < 0.3
        model = "base" if self.random.random() < 0.05 else "+".join(picked[: 1 + pair])
        prompt = random_tokens(self.random.randrange(20), self.random.choice([4, 40]))
        abort = self.random.random() < 0.05
        body = {"model": model, "prompt": prompt, "max_tokens": 200 if abort else 3, "stream": True}
        body |= {"temperature": 0, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        began = {name: len(self.history[name]) - 1 for name in model.split("+") if name != "base"}
        async with http.stream("POST", "/v1/completions", json=body) as reply:
            if reply.status_code == httpx.codes.NOT_FOUND:
                self.counts["404 for a removed name"] += 1
                self.observe(began, None)
                return
            reply.raise_for_status()
            if began:
                self.observe(began, reply.headers["X-Adapter-Versions"])
            lines = []
            async for line in reply.aiter_lines():
                if line.startswith('data: {"error"'):
                    raise httpx.HTTPError(line)
                lines.append(line)
                if abort:
                    self.counts["aborted"] += 1
                    break
        self.ended.append(time.monotonic())
        versions = reply.headers.get("X-Adapter-Versions", "base")
        self.answers.append((versions, prompt, read_choice(lines)))

    async def traffic(self, server: Server, requests: int, kill: bool) -> None:
        tickets = iter(range(requests))

        async def client(http: httpx.AsyncClient) -> None:
            for _ in tickets:
                await self.counting_failures(self.ask(http))

        async def operator(clients: asyncio.Future[Any]) -> None:
            while not clients.done() and not self.killing:
                name = self.random.choice(self.names[: self.random.choice([10, len(self.names)])])
                action = self.random.choice(ACTIONS) if self.history[name][-1] else "add"
                await self.counting_failures(asyncio.to_thread(self.change, server, name, action))
                await asyncio.sleep(self.random.uniform(0, 0.4))

        self.killing = False
        async with httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False) as http:
            http.headers["Authorization"] = f"Bearer {self.key}"
            clients = asyncio.gather(*(client(http) for _ in range(CLIENTS)))
            changes = asyncio.create_task(operator(clients))
            # The kill comes as the round's last request starts, with others in flight.
            while kill and length_hint(tickets):
                await asyncio.sleep(0.005)
            if kill:
                self.killing = True
                server.kill()
                self.counts["kills"] += 1
                since = time.monotonic() - WRITE_SECONDS - 0.5
                self.counts["ended just before a kill"] += sum(at > since for at in self.ended)
            await asyncio.gather(clients, changes)

    async def counting_failures(self, call: Any) -> None:
        try:
            await call
        except (httpx.HTTPError, RefusalError, UnreachableError) as error:
            self.counts["cut off by a kill" if self.killing else "failed outside a kill"] += 1
            if not self.killing:
                print(repr(error), file=sys.stderr)

    def gaps(self) -> Iterator[float]:
        for versions, prompt, choice in sorted(self.answers, key=lambda answer: answer[0]):
            parts = [self.weights[part] for part in versions.split("+") if part != "base"]
            yield gap_to_peft(self.zoo, "+".join(parts) or "base", prompt, choice)

    def memory_growth(self, server: Server, cycles: int) -> float:
        def resident_after(count: int) -> int:
            for cycle in range(count):
                name = f"{'lora' if cycle % 2 else 'prompt'}-cycle-{len(self.weights)}"
                self.change(server, name, "add")
                server.complete(name, random_tokens(cycle, 8), max_tokens=2)
                self.change(server, name, "remove")
            wait_until(lambda: server.metric("adapter_server_loaded_adapters") == 0)
            main = psutil.Process(server.process.pid)
            return sum(each.memory_info().rss for each in [main, *main.children(recursive=True)])

        # The server has preloaded some of these.
        for name in list(self.described):
            self.change(server, name, "remove")
        before = resident_after(WARM_UP_CYCLES)
        return resident_after(cycles) / before - 1


def _release(info: dict[str, Any] | None) -> object:
    kept = info and [(version["version"], version["digest"]) for version in info["versions"]]
    return info and (info["version"], info["aliases"], info["traffic"], kept)


def run(soak: Soak, args: argparse.Namespace) -> dict[str, float]:
    rounds = args.kills + 1
    for number in range(rounds):
        with Server(soak.flags, key=ADMIN_KEY, show_log=False) as server:
            soak.key = soak.key or Client(server.url, ADMIN_KEY).create_key("t", "t/").key
            soak.check_nothing_was_lost(server)
            for name in soak.names if number == 0 else ():
                soak.change(server, name, "add")
            asyncio.run(soak.traffic(server, args.requests // rounds, kill=number < args.kills))
    # A small KV cache, since the pages of a large one would pass for growth as they are touched.
    flags = [*soak.flags, "--kv-cache-memory-bytes", "8M"]
    with Server(flags, key=ADMIN_KEY, show_log=False) as server:
        soak.check_nothing_was_lost(server)
        soak.counts["miscounted"] = soak.miscounted(server)
        counts = Counter(soak.counts)
        growth = soak.memory_growth(server, args.cycles)
    gaps = list(soak.gaps())
    counts["wrong"] += sum(not gap <= TOLERANCES["float32"] for gap in gaps)
    counts["stale"] = soak.stale_replies()
    counts["failed outside a kill"] += 0
    return {"checked": len(gaps), **counts, "largest gap": max(gaps), "memory growth": growth}


def main() -> None:
    parser = argparse.ArgumentParser(description="Soak test of the adapter lifecycle.")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--adapters", type=int, default=200, help="at most 1000")
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--cycles", type=int, default=500)
    args = parser.parse_args()
    torch.set_num_threads(1)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        results = run(Soak(Path(folder), args.adapters), args)
    print(json.dumps({**results, "seconds": round(time.monotonic() - started)}, indent=2))
    faults = sum(
        results[key] for key in ("wrong", "stale", "lost", "miscounted", "failed outside a kill")
    )
    sys.exit(bool(faults or results["memory growth"] > MEMORY_GROWTH_TARGET))


if __name__ == "__main__":
    main()
