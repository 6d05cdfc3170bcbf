"""Copies soft prompts over a step's input embeddings. Needs only torch."""

import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.device_slots import SlotCache, SlotReport
from adapter_commons.worker.holder import Holder, Tensors
from adapter_commons.worker.step import Step
from prompt_adapter.rows import ROWS_KEY


class Overlay(Holder):
    # Last, since what changes the embedding must not reach a soft prompt's rows.
    order = 2

    def __init__(self, slots: torch.Tensor) -> None:
        """`slots` is `[count, tokens, width]`, on the model's device and in its dtype."""
        self.cache = SlotCache(slots.flatten(1))
        self._slotless: set[str] = set()

    def load(self, digest: str, tensors: Tensors, *, takes_slot: bool = True) -> None:
        self.cache.load(digest, tensors[ROWS_KEY])
        if not takes_slot:
            self._slotless.add(digest)

    def drop(self, digest: str) -> None:
        self.cache.drop(digest)
        self._slotless.discard(digest)

    def report(self) -> SlotReport:
        return self.cache.table.report()

    def apply(self, step: Step) -> None:
        """A chunk, a cache hit or a preemption can start or end a step inside a soft prompt."""
        for digest, segment in step.of(Kind.SOFT_PROMPT):
            (rows,) = self.cache.host[digest]
            first, start = segment.computed, segment.rows.start
            if (count := min(len(rows) - first, len(segment.rows))) > 0:
                if digest not in self._slotless:
                    (rows,) = self.cache.resident(digest)
                target = step.embeds[start : start + count]
                target.copy_(rows[first : first + count], non_blocking=True)
