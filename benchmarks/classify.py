"""Classifies 32 texts with 8 adapters: over HTTP, and with PEFT in this process."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import torch
import transformers

from benchmarks import adapters, page
from benchmarks.rounds import alternate
from benchmarks.servers import Ours
from tests.support.classifiers import Classifiers
from tests.support.models import SMOLLM

_TEXTS, _TOKENS, _LABELS, _TARGET = 32, 32, 3, 3


def run() -> list[str]:
    names, heads = adapters.names("classifier"), Classifiers(SMOLLM, adapters.WORK / "adapters")
    for name in names:
        heads.add(name, peft.LoraConfig(r=16, target_modules="all-linear"), _LABELS, noise=0.01)
    model, draw = _loaded(heads), random.Random(0)

    def texts() -> list[list[list[int]]]:
        """For each adapter. All are new, so no cache helps."""
        each = range(_TEXTS // len(names))
        return [[draw.choices(range(100, 40000), k=_TOKENS) for _ in each] for _ in names]

    def ours() -> float:
        started = time.perf_counter()
        with server.thawed(), ThreadPoolExecutor(len(names)) as pool:
            list(
                pool.map(
                    lambda n, ids: server.post("/classify", model=n, input=ids), names, texts()
                )
            )
        return _TEXTS / (time.perf_counter() - started)

    @torch.inference_mode()
    def mixed() -> float:
        started, ids = time.perf_counter(), torch.tensor(texts())
        model(input_ids=ids.flatten(0, 1), adapter_names=[n for n in names for _ in ids[0]])
        return _TEXTS / (time.perf_counter() - started)

    @torch.inference_mode()
    def in_turn() -> float:
        started = time.perf_counter()
        for name, ids in zip(names, texts(), strict=True):
            model.set_adapter(name, inference_mode=True)
            model(input_ids=torch.tensor(ids))
        return _TEXTS / (time.perf_counter() - started)

    peers = {"PEFT, in one mixed batch": mixed, "PEFT, one adapter after another": in_turn}
    with Ours(
        "--lora-modules", *(f"{n}={folder}" for n, folder in heads.folders.items())
    ) as server:
        ours()
        rates = alternate({"ours": ours, **peers}, rounds=10, seconds_per_side=60)
    rows = []
    for peer in peers:
        ratio = rates.ratio("ours", peer)
        figures = (f"{rates['ours']:.1f}", f"{rates[peer]:.1f}", f"{ratio:.2f}")
        rows.append([peer, *figures, page.verdict(ratio >= _TARGET)])
    return [
        page.table(
            ["Peer", "Our texts per second", "The peer's", "Ratio", f"Target: {_TARGET}"], rows
        )
    ]


def _loaded(heads: Classifiers) -> peft.PeftModel:
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        SMOLLM, num_labels=_LABELS, dtype=torch.bfloat16
    )
    (first, folder), *others = heads.folders.items()
    model = peft.PeftModel.from_pretrained(base, folder, first, autocast_adapter_dtype=False)
    for name, folder in others:
        model.load_adapter(folder, name, autocast_adapter_dtype=False)
    return model.eval()
