"""Tells a LoRA on the head which rows of the logits are its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Step
from adapter_server.bridge.contract import worker as patches
from lora_bridge.lora.vocabulary import VocabularyLoras


def head_of(model: Any, config: Any) -> Any:
    """None unless each request has one row of logits, and one more for each draft token."""
    speculation = config.speculative_config
    sharded = getattr(config.parallel_config, "enable_batch_sharded_sampling", False)
    in_order = not sharded and (speculation is None or speculation.method == "ngram")
    heads = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
    return heads[0] if in_order and len(heads) == 1 else None


class Head:
    def __init__(self, model: Any, processor: Any, loras: VocabularyLoras) -> None:
        # The one that is under way.
        self.step: Step | None = None
        self._scored: torch.Tensor | None = None
        spans: list[tuple[str, Sequence[int]]] = []

        @patches.LOGITS.around(model)
        def locate_and_compute(
            compute: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            spans.extend(self._spans_within(hidden))
            try:
                return compute(hidden, *args, **kwargs)
            finally:
                spans.clear()

        @patches.PROJECT.around(processor)
        def project_and_adapt(project: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if (logits := project(hidden, *args, **kwargs)) is not None:
                loras.add_to_logits(spans, hidden, logits)
            return logits

    @contextmanager
    def scoring(self, hidden_states: torch.Tensor) -> Iterator[None]:
        """Meanwhile, logits are computed for slices of the step's `hidden_states`."""
        self._scored = hidden_states
        try:
            yield
        finally:
            self._scored = None

    def _spans_within(self, hidden: torch.Tensor) -> Iterator[tuple[str, range]]:
        for digest, segment in self.step.of(Kind.LORA) if self.step else ():
            first, rows = 0, segment.sampled
            if self._scored is not None:
                offset = hidden.storage_offset() - self._scored.storage_offset()
                first, rows = int(offset) // self._scored.stride(0), segment.rows
            yield digest, range(max(rows.start - first, 0), min(rows.stop - first, len(hidden)))
