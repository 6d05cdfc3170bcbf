"""LoRA on the input embedding and the output head, applied outside the model. Needs only torch.

vLLM's own wrappers exist for some models only, miss Gemma's embedding scale in 0.32, and kill
the engine or refuse when a request asks for prompt logprobs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from adapter_commons.batch import device_indices, host_copy
from adapter_commons.lru import SlotTable
from lora_bridge.factors import Factors


class FactorSlots:
    """The factors of one module: all in host memory, and the latest used on the device."""

    def __init__(self, slots: torch.Tensor) -> None:
        """`slots` is `[count, rank * (inputs + outputs)]`, on the model's device, in its dtype."""
        self._slots = slots
        self._table = SlotTable(len(slots))
        self._host: dict[str, Factors] = {}

    def __contains__(self, digest: str) -> bool:
        return digest in self._host

    def load(self, digest: str, factors: Factors) -> None:
        dtype, device = self._slots.dtype, self._slots.device
        self._host[digest] = Factors(*(host_copy(f, dtype, device) for f in (factors.a, factors.b)))

    def drop(self, digest: str) -> None:
        self._table.release(digest)
        self._host.pop(digest, None)

    def groups(
        self, spans: Iterable[tuple[str, Sequence[int]]]
    ) -> Iterator[tuple[Factors, torch.Tensor]]:
        """Each LoRA's factors and rows, on the device. Use the factors before taking the next."""
        rows: dict[str, list[int]] = defaultdict(list)
        for digest, span in spans:
            if span and digest in self._host:
                rows[digest] += span
        for digest, indices in rows.items():
            yield self._resident(digest), device_indices(indices, self._slots.device)

    def _resident(self, digest: str) -> Factors:
        host = self._host[digest]
        slot, filled = self._table.acquire(digest)
        sizes = [host.a.numel(), host.b.numel()]
        a, b = self._slots[slot, : sum(sizes)].split_with_sizes(sizes)
        factors = Factors(a.view_as(host.a), b.view_as(host.b))
        if not filled:
            factors.a.copy_(host.a, non_blocking=True)
            factors.b.copy_(host.b, non_blocking=True)
        return factors


def add_to_embeddings(
    embeds: torch.Tensor, token_ids: torch.Tensor, factors: Factors, rows: torch.Tensor
) -> None:
    """`embeds[row] += b @ a[:, token_ids[row]]` for each of `rows`, in place."""
    picked = factors.a.index_select(1, token_ids.index_select(0, rows))
    embeds.index_add_(0, rows, picked.T @ factors.b.T)


def add_to_logits(
    logits: torch.Tensor, hidden: torch.Tensor, factors: Factors, rows: torch.Tensor
) -> None:
    """`logits[row] += b @ a @ hidden[row]` for each of `rows`, in place."""
    shrunk = hidden.index_select(0, rows).to(factors.a.dtype) @ factors.a.T
    logits.index_add_(0, rows, (shrunk @ factors.b.T).to(logits.dtype))
