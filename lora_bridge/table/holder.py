"""Looks a request's tokens up in its own embedding table. Needs only torch."""

import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.holder import Holder, Tensors
from adapter_commons.worker.slots import SlotReport, SlotTable, rows_by_digest
from adapter_commons.worker.step import Step


class Tables(Holder):
    """`slots` is `[count, vocabulary, width]`. The API process loads no more than fit."""

    def __init__(self, slots: torch.Tensor, scale: float) -> None:
        self._slots, self._scale, self._table = slots, scale, SlotTable(len(slots))

    def load(self, digest: str, tensors: Tensors) -> None:
        (rows,) = tensors.values()
        self._slots[self._table.acquire(digest)[0]].copy_(rows * self._scale)

    def drop(self, digest: str) -> None:
        self._table.release(digest)

    def report(self) -> SlotReport:
        return self._table.report()

    def apply(self, step: Step) -> None:
        """`embeds[row] = table[ids[row]]`."""
        spans = ((digest, segment.token_rows) for digest, segment in step.of(Kind.EMBEDDING))
        for digest, rows in rows_by_digest(spans, step.embeds.device):
            slot, filled = self._table.acquire(digest)
            assert filled
            found = self._slots[slot].index_select(0, step.ids.index_select(0, rows))
            step.embeds.index_copy_(0, rows, found)
