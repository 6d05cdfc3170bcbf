"""LoRA on the input embedding and the output head, applied outside the model. Needs only torch.

vLLM's own wrappers exist for some models only, miss Gemma's embedding scale in 0.32, and kill
the engine or refuse when a request asks for prompt logprobs.
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.worker.device_slots import SlotCache, SlotTable, rows_by_digest
from adapter_commons.worker.holder import Holder, Site, Spans, Tensors
from adapter_commons.worker.step import Step
from lora_bridge.factors import EMBEDDING, HEAD, canonical_factors, last_name


def end_shapes(site: Site) -> dict[str, LinearShape]:
    """Those of the embedding and the head that this engine can adapt."""
    shapes = {HEAD: LinearShape(site.vocabulary, site.width)} if site.adapts_head else {}
    if site.embedding_scale is not None:
        shapes[EMBEDDING] = LinearShape(site.width, site.vocabulary)
    return shapes


class _GrowingCache(SlotCache):
    """Its slots are as many and as large as the loaded adapters need, since most LoRAs need none.

    It grows in a load and never in a step, so a full device fails that load and not the engine.
    """

    def __init__(self, most_slots: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(torch.empty(0, 0, dtype=dtype, device=device))
        self._most_slots = most_slots

    def load(self, digest: str, *tensors: torch.Tensor) -> None:
        count, values = self._slots.shape
        needed = min(len(self.host.keys() | {digest}), self._most_slots)
        shape = max(count, needed), max(values, sum(tensor.numel() for tensor in tensors))
        if shape != (count, values):
            self._start_anew(*shape)
        super().load(digest, *tensors)

    def drop(self, digest: str) -> None:
        super().drop(digest)
        if len(self._slots) and not self.host:
            self._start_anew(0, 0)

    def _start_anew(self, count: int, values: int) -> None:
        """Each adapter is copied from the host again at its next use."""
        old = self._slots
        # A tensor that is made in inference mode could be written only in that mode.
        with torch.inference_mode(False):
            self._slots = torch.empty(count, values, dtype=old.dtype, device=old.device)
        self.table = SlotTable(count)


class VocabularyLoras(Holder):
    """vLLM holds the factors of all other layers."""

    # This holder runs after a table's, since it adds to that table's rows.
    order = 1

    def __init__(self, site: Site, slots: int) -> None:
        self._site = site
        # Each row of the embedding is rounded once. Some models magnify a second rounding so much
        # that the self-check could not tell it from a fault.
        dtypes = {EMBEDDING: torch.float32, HEAD: site.dtype}
        self._caches = {
            module: _GrowingCache(slots, dtypes[module], site.device) for module in end_shapes(site)
        }

    def load(self, digest: str, tensors: Tensors) -> None:
        for module, factors in canonical_factors(tensors).items():
            if (name := last_name(module)) in (EMBEDDING, HEAD):
                a, b, extra = factors.a, factors.b, self._site.extra_tokens
                if name == EMBEDDING:
                    a, b = pad(a, (0, extra)), b * (self._site.embedding_scale or 1)
                self._caches[name].load(digest, a, pad(b, (0, 0, 0, extra * (name == HEAD))))

    def drop(self, digest: str) -> None:
        for cache in self._caches.values():
            cache.drop(digest)

    def needs_steps(self, digest: str) -> bool:
        return any(digest in cache.host for cache in self._caches.values())

    def apply(self, step: Step) -> None:
        """`embeds[row] += b @ a[:, ids[row]]`."""
        spans = ((digest, segment.token_rows) for digest, segment in step.of(Kind.LORA))
        for (a, b), rows in self._groups(EMBEDDING, spans):
            picked = a.index_select(1, step.ids.index_select(0, rows))
            sums = step.embeds.index_select(0, rows) + picked.T @ b.T
            step.embeds.index_copy_(0, rows, sums.to(step.embeds.dtype))

    def edit_logits(self, spans: Spans, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        """`logits[row] += b @ a @ hidden[row]` for the rows of each LoRA, in place."""
        for (a, b), rows in self._groups(HEAD, spans):
            shrunk = hidden.index_select(0, rows).to(a.dtype) @ a.T
            logits.index_add_(0, rows, (shrunk @ b.T).to(logits.dtype))

    def _groups(
        self, module: str, spans: Spans
    ) -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
        if cache := self._caches.get(module):
            own = (span for span in spans if span[0] in cache.host)
            for digest, rows in rows_by_digest(own, self._site.device):
                yield cache.resident(digest), rows
