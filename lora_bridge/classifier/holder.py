"""Puts a classifier's logits in the place of its request's next-token logits. Needs only torch."""

from collections.abc import Mapping

import torch

from adapter_commons.worker.device_slots import host_copy, rows_by_digest
from adapter_commons.worker.holder import Holder, Site, Spans, Tensors
from lora_bridge.classifier.reader import BIAS, TOKENS, WEIGHT


def logits_in(logprobs: Mapping[int, float], count: int) -> list[float]:
    """The sampler has subtracted one number from all columns, which the last one tells."""
    return [logprobs[label] - logprobs[count] for label in range(count)]


class Heads(Holder):
    """A head is small, so it stays in host memory, and is copied in the step that needs it."""

    def __init__(self, site: Site) -> None:
        self._device = site.device
        self._held: dict[str, list[torch.Tensor]] = {}
        # Of the rerankers that score by the logits of one or two tokens.
        self._tokens: dict[str, list[int]] = {}

    def load(self, digest: str, tensors: Tensors) -> None:
        if TOKENS in tensors:
            self._tokens[digest] = tensors[TOKENS].long().tolist()
        parts = (tensors[name] for name in (WEIGHT, BIAS) if name in tensors)
        self._held[digest] = [host_copy(part, torch.float32, self._device) for part in parts]

    def drop(self, digest: str) -> None:
        self._held.pop(digest, None)
        self._tokens.pop(digest, None)

    def replace_logits(self, spans: Spans, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        """A row gets a column for each label, then a zero, and minus infinity for the rest."""
        for digest, rows in rows_by_digest(spans, self._device):
            if tokens := self._tokens.get(digest):
                true, *false = (logits[:, at, None].index_select(0, rows).float() for at in tokens)
                own = true - false[0] if false else true
            else:
                head = [part.to(self._device, non_blocking=True) for part in self._held[digest]]
                own = torch.nn.functional.linear(hidden.index_select(0, rows).float(), *head)
            own = torch.nn.functional.pad(own, (0, 1)).to(logits.dtype)
            logits.index_fill_(0, rows, -torch.inf)
            logits[:, : own.shape[1]].index_copy_(0, rows, own)
