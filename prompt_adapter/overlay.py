"""Copies soft prompts over a step's input embeddings. Needs only torch."""

from collections.abc import Iterable

import torch

from adapter_commons.batch import host_copy
from adapter_commons.lru import SlotReport, SlotTable
from prompt_adapter.spans import Span


class Overlay:
    """Soft prompts in host memory, and the device slots that cache them.

    `slots` is `[slot count, slot tokens, width]`, on the model's device and in its dtype.
    """

    def __init__(self, slots: torch.Tensor) -> None:
        self._slots = slots
        self._table = SlotTable(len(slots))
        self._host: dict[str, torch.Tensor] = {}
        self._slotless: set[str] = set()

    def load(self, digest: str, rows: torch.Tensor, *, takes_slot: bool = True) -> None:
        """Keep a copy of `rows` (`[virtual tokens, width]`). Call it outside a step."""
        self._host[digest] = host_copy(rows, self._slots.dtype, self._slots.device)
        if not takes_slot:
            self._slotless.add(digest)

    def drop(self, digest: str) -> None:
        """Forget a soft prompt that no request uses."""
        self._table.release(digest)
        self._host.pop(digest, None)
        self._slotless.discard(digest)

    def report(self) -> SlotReport:
        return self._table.report()

    def apply(self, spans: Iterable[Span], inputs_embeds: torch.Tensor) -> None:
        """Overwrite each span's rows of `inputs_embeds` (`[tokens, width]`) in place.

        Nothing waits for the device. Copies run in order on one stream, so a slot may change
        hands right after its rows are read, and a step may use more prompts than there are slots.
        """
        for span in spans:
            rows = self._resident_rows(span.digest)[span.first : span.first + span.count]
            inputs_embeds[span.batch_row : span.batch_row + span.count].copy_(
                rows, non_blocking=True
            )

    def _resident_rows(self, digest: str) -> torch.Tensor:
        host = self._host[digest]
        if digest in self._slotless:
            return host
        slot, filled = self._table.acquire(digest)
        rows = self._slots[slot, : len(host)]
        if not filled:
            rows.copy_(host, non_blocking=True)
        return rows
