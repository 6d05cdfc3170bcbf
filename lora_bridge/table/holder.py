"""Gives requests their own rows of the embedding and of the output head. Needs only torch."""

from collections.abc import Iterator

import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.device_slots import SlotReport, SlotTable, host_copy, rows_by_digest
from adapter_commons.worker.holder import Holder, Site, Spans, Tensors
from adapter_commons.worker.step import Step
from lora_bridge.table.table import Rows, Table


class Tables(Holder):
    """A whole matrix lies in a slot. Few rows stay in host memory, and are copied in each step."""

    def __init__(self, site: Site, kind: Kind, slots: int) -> None:
        """The API process loads no more than `slots`, if there are any. A CPU sets none aside."""
        self._site, self._kind, self._table = site, kind, SlotTable(slots)
        count, matrices = slots * (site.device.type != "cpu"), 1 + site.adapts_head
        self._slots = site.empty(count, matrices, site.all_tokens, site.width)
        self._held: dict[str, Table] = {}

    def load(self, digest: str, tensors: Tensors) -> None:
        site, table = self._site, Table.from_tensors(tensors)
        slot = self._table.acquire(digest)[0] if self._kind is Kind.EMBEDDING else 0
        room = list(self._slots[slot]) if len(self._slots) else []

        def keep(rows: Rows) -> Rows:
            if rows.ids is None and room:
                return Rows(room.pop()[: len(rows.values)].copy_(rows.values))
            ids = None if rows.ids is None else host_copy(rows.ids, torch.int64, site.device)
            return Rows(host_copy(rows.values, site.dtype, site.device), ids)

        shift = None if table.shift is None else host_copy(table.shift, site.dtype, site.device)
        self._held[digest] = table.moved(keep, shift)

    def drop(self, digest: str) -> None:
        self._table.release(digest)
        self._held.pop(digest, None)

    def report(self) -> SlotReport:
        return self._table.report()

    def vocabulary(self, digest: str) -> int:
        return self._held[digest].vocabulary

    def apply(self, step: Step) -> None:
        """`embeds[row] = table[ids[row]]`."""
        spans = ((digest, segment.token_rows) for digest, segment in step.of(self._kind))
        for table, rows in self._groups(spans):
            if not table.embedding:
                continue
            values, tokens = self._here(table.embedding.values), step.ids.index_select(0, rows)
            ids = None if table.embedding.ids is None else self._here(table.embedding.ids)
            at = tokens if ids is None else torch.searchsorted(ids, tokens.long())
            # A draft, or the token of a request that has overflowed, may lie outside.
            at = at.clamp(0, len(values) - 1)
            found = values.index_select(0, at) * (self._site.embedding_scale or 1)
            if ids is not None:
                is_own = ids.index_select(0, at) == tokens
                found = torch.where(is_own[:, None], found, step.embeds.index_select(0, rows))
            step.embeds.index_copy_(0, rows, found)

    def edit_logits(self, spans: Spans, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        for table, rows in self._groups(spans):
            if table.head:
                values = self._here(table.head.values)
                own = self._site.linear(hidden.index_select(0, rows).to(values.dtype), values)
                if table.head.ids is None:
                    logits[:, : len(values)].index_copy_(0, rows, own.to(logits.dtype))
                else:
                    logits[rows[:, None], self._here(table.head.ids)] = own.to(logits.dtype)
            if table.shift is not None:
                shift = self._here(table.shift).to(logits.dtype).expand(len(rows), -1)
                logits[:, : shift.shape[1]].index_add_(0, rows, shift)

    def _groups(self, spans: Spans) -> Iterator[tuple[Table, torch.Tensor]]:
        for digest, rows in rows_by_digest(spans, self._site.device):
            if self._kind is Kind.EMBEDDING:
                self._table.acquire(digest)
            yield self._held[digest], rows

    def _here(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._site.device, non_blocking=True)
