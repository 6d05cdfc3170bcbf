"""Embedders against stock vLLM's pooling engine and sentence-transformers, and beside a chat.

A round embeds 256 new texts of 128 tokens, in 8 requests at once. All sides have the same dtype,
which is the peers' quicker one. The chat asks a LoRA for one token, and the bulk that generates
has a LoRA of the embedder's shape.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from random import uniform
from statistics import geometric_mean, mean

import torch

from benchmarks import adapters, embed_sides, page
from benchmarks.duels import duel
from benchmarks.embed_sides import Batches, Side, new_texts
from benchmarks.peers import quicker_dtype
from benchmarks.rounds import alternate
from benchmarks.servers import Ours

TEXTS, TOKENS, ROUNDS, SECONDS_PER_SIDE = 256, 128, 4, 35
_MERGED, _MERGED_TARGET, _CHAT_TARGET, _CHAT_TOKENS = "stock vLLM, merged", 0.95, 1.2, 16
# The largest distance between two sides' unit vectors for one text.
_ROUNDING = 0.1
_HEADINGS = ["Case", "Against", "Texts per second", "Ratio", "Target", "Result"]


def against_merged() -> list[str]:
    rows, dtype = [], quicker_dtype()
    with embed_sides.ours(["lasttoken-0", "lasttoken-1", "mean-0", "mean-1"], dtype) as server:
        for mode, title in (("lasttoken", "last token"), ("mean", "mean")):
            with embed_sides.stock_merged(name := f"{mode}-0", dtype) as stock:
                ours, theirs = (partial(embed_sides.over_http, each) for each in (server, stock))
                _check_agreement(ours, {_MERGED: theirs}, names := [name] * adapters.FEW)
                found = duel(*(partial(_rate, s, names) for s in (ours, theirs)), _MERGED_TARGET)
            rates = f"{geometric_mean(found.ours):.1f} / {geometric_mean(found.theirs):.1f}"
            rows.append([f"One embedder, {title}", _MERGED, rates, *found.cells])
    return [page.table(_HEADINGS, rows), f"All sides ran in {dtype}."]


def against_many() -> list[str]:
    names, dtype = adapters.names("lasttoken"), quicker_dtype()
    with embed_sides.ours(names, dtype) as server, embed_sides.stock_loras(names, dtype) as stock:
        peers = {
            "sentence-transformers": embed_sides.in_process(names, dtype),
            "stock vLLM, 8 LoRAs": partial(embed_sides.over_http, stock),
        }
        _check_agreement(ours := partial(embed_sides.over_http, server), peers, names)
        sides = {name: partial(_rate, s, names) for name, s in {"ours": ours, **peers}.items()}
        rates, rows = alternate(sides, ROUNDS, SECONDS_PER_SIDE), []
    for peer in peers:
        ratio = rates.ratio("ours", peer)
        figures = (f"{rates['ours']:.1f} / {rates[peer]:.1f}", f"{ratio:.2f}", "1")
        rows.append(["8 embedders, last token", peer, *figures, page.verdict(ratio >= 1)])
    return [page.table(_HEADINGS, rows), f"All sides ran in {dtype}."]


def beside_a_chat() -> list[str]:
    loras = [f"{name}={adapters.folder(name)}" for name in ("lora-0", "lora-1")]
    with embed_sides.ours(["lasttoken-0"], quicker_dtype(), *loras) as server, server.thawed():

        def embed(texts: list[str]) -> object:
            return embed_sides.vectors(server, "lasttoken-0", texts)

        def generate(texts: list[str]) -> object:
            body = {"model": "lora-0", "prompt": texts, "max_tokens": 1, "temperature": 0}
            return server.post("/v1/completions", **body)

        bulks = {"embeds": embed, "generates": generate}
        for bulk in bulks.values():
            bulk(new_texts(2, TOKENS))
        idle = min(_chat_ms(server) for _ in range(3))
        sides = {name: partial(_chat_ms_beside, server, bulk) for name, bulk in bulks.items()}
        waits = alternate(sides, ROUNDS, SECONDS_PER_SIDE)
    ratio = waits.ratio("embeds", "generates")
    row = [
        *("A chat beside a bulk that embeds", "one that generates"),
        *(f"{waits['embeds']:.0f} / {waits['generates']:.0f}", f"{ratio:.2f}"),
        *(f"at most {_CHAT_TARGET}", page.verdict(ratio <= _CHAT_TARGET)),
    ]
    headings = [*_HEADINGS[:2], "First token, ms", *_HEADINGS[3:]]
    return [page.table(headings, [row]), f"On the idle server, it took {idle:.0f} ms."]


def _check_agreement(ours: Side, peers: Mapping[str, Side], names: Sequence[str]) -> None:
    """It warms each side up too. Another adapter's vectors show that rounding hides no LoRA."""
    batches: Batches = [(name, new_texts(2, TOKENS)) for name in names]
    others = [(f"{name[:-1]}{int(name[-1]) ^ 1}", texts) for name, texts in batches]
    expected = ours(batches)
    effect = float(torch.dist(ours(others), expected) / len(expected) ** 0.5)
    for peer, side in peers.items():
        distance = float((side(batches) - expected).norm(dim=-1).max())
        print(f"{peer} is within {distance:.3f}, and another adapter {effect:.3f} away", flush=True)
        assert distance <= min(_ROUNDING, effect / 2), f"{peer} gives other vectors"


def _rate(side: Side, names: Sequence[str]) -> float:
    batches = [(name, new_texts(TEXTS // len(names), TOKENS)) for name in names]
    started = time.perf_counter()
    return len(side(batches)) / (time.perf_counter() - started)


def _chat_ms(server: Ours) -> float:
    chat = [{"role": "user", "content": new_texts(1, _CHAT_TOKENS)[0]}]
    started = time.perf_counter()
    server.post("/v1/chat/completions", model="lora-1", messages=chat, max_tokens=1, temperature=0)
    return (time.perf_counter() - started) * 1000


def _chat_ms_beside(server: Ours, bulk: Callable[[list[str]], object]) -> float:
    """The mean over chats that follow each other, with pauses, for as long as the bulk runs."""
    batches, times = [new_texts(TEXTS // adapters.FEW, TOKENS) for _ in range(adapters.FEW)], []
    with ThreadPoolExecutor(len(batches)) as pool:
        calls = [pool.submit(bulk, texts) for texts in batches]
        while wait(calls, timeout=uniform(0.1, 0.3)).not_done:
            times.append(_chat_ms(server))
    for call in calls:
        call.result()
    return mean(times)
