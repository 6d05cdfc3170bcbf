"""Lets adapters edit their own rows of the logits, and keeps each request to its own token ids."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import pad
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.device_slots import device_indices
from adapter_commons.worker.holder import Holder, Site
from adapter_commons.worker.step import Step
from adapter_server.bridge.contract import worker as patches


def head_of(model: Any, config: Any) -> Any:
    """None unless each request has one row of logits, and one more for each draft token."""
    sharded = getattr(config.parallel_config, "enable_batch_sharded_sampling", False)
    heads = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
    return heads[0] if not sharded and len(heads) == 1 else None


class Head:
    def __init__(self, model: Any, config: Any, site: Site, holders: Mapping[Kind, Holder]) -> None:
        """`holders` are in the order in which they edit."""
        # The step that is under way.
        self.step: Step | None = None
        self._site, self._holders = site, holders
        self._scored: torch.Tensor | None = None
        self._spans: dict[Kind, list[tuple[str, range]]] = {}
        patches.LOGITS.around(model)(self._compute)
        patches.PROJECT.around(head_of(model, config))(self._project)

    def _compute(self, compute: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.step and self.step.segments:
            self._spans = {kind: [*self._spans_within(kind, hidden)] for kind in self._holders}
        try:
            # The mask comes afterwards, since a soft cap would make minus infinity finite.
            if (logits := compute(hidden, *args, **kwargs)) is not None:
                self._mask(logits)
                for kind, spans in self._spans.items() if self._scored is None else ():
                    self._holders[kind].replace_logits(spans, hidden, logits)
            return logits
        finally:
            self._spans = {}

    def _project(self, project: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if (logits := project(hidden, *args, **kwargs)) is not None:
            if self._site.extra_tokens:
                logits = pad(logits, (0, self._site.extra_tokens))
            for kind, spans in self._spans.items():
                self._holders[kind].edit_logits(spans, hidden, logits)
        return logits

    def _mask(self, logits: torch.Tensor) -> None:
        usual = self._site.vocabulary
        own = {
            row: size
            for kind, spans in self._spans.items()
            for digest, rows in spans
            if (size := self._holders[kind].vocabulary(digest))
            for row in rows
        }
        if own:
            sizes = [own.get(row, usual) for row in range(len(logits))]
            columns = torch.arange(min(sizes), logits.shape[1], device=logits.device)
            is_foreign = columns >= device_indices(sizes, logits.device)[:, None]
            logits[:, min(sizes) :].masked_fill_(is_foreign, -torch.inf)
        elif self._site.extra_tokens:
            logits[:, usual:] = -torch.inf

    @contextmanager
    def scoring(self, hidden_states: torch.Tensor) -> Iterator[None]:
        """Meanwhile, logits are computed for slices of the step's `hidden_states`."""
        self._scored = hidden_states
        try:
            yield
        finally:
            self._scored = None

    def _spans_within(self, kind: Kind, hidden: torch.Tensor) -> Iterator[tuple[str, range]]:
        for digest, segment in self.step.of(kind) if self.step else ():
            first, rows = 0, segment.sampled
            if self._scored is not None:
                offset = hidden.storage_offset() - self._scored.storage_offset()
                first, rows = int(offset) // self._scored.stride(0), segment.rows_of(kind)
            yield digest, range(max(rows.start - first, 0), min(rows.stop - first, len(hidden)))
