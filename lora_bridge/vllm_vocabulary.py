"""Applies LoRA on the embedding and the head to a runner's steps, in the worker process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from safetensors import safe_open
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from adapter_commons.batch import BatchLayout, TokenRows
from adapter_commons.checkpoint import LinearShape
from lora_bridge.factors import EMBEDDING, HEAD, Factors, canonical_modules, factor_keys, last_name
from lora_bridge.vocabulary import FactorSlots, add_to_embeddings, add_to_logits


class VocabularyLoras:
    def __init__(self, model: Any, config: Any, device: torch.device) -> None:
        """`config` is the `VllmConfig`. `shapes` has the modules that this engine can adapt."""
        vocabulary = config.model_config.get_vocab_size()
        width = config.model_config.get_inputs_embeds_size()
        self.shapes: dict[str, LinearShape] = {}
        self._scale = embedding_scale(model, vocabulary, device)
        if self._scale is not None:
            self.shapes[EMBEDDING] = LinearShape(width, vocabulary)
        heads = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
        if len(heads) == 1 and _samples_in_batch_order(config):
            self.shapes[HEAD] = LinearShape(vocabulary, width)
            self._hook_head(model, heads[0])
        size = (
            config.lora_config.max_loras,
            config.lora_config.max_lora_rank * (vocabulary + width),
        )
        self._slots = {
            module: FactorSlots(torch.empty(size, dtype=config.model_config.dtype, device=device))
            for module in self.shapes
        }
        # Of the requests whose LoRA adapts either module.
        self.digests: dict[str, str] = {}
        self._drafts: dict[str, list[int]] = {}
        # Which rows of the step, and of those that it samples from, belong to which LoRA.
        self._token_spans: list[tuple[str, range]] = []
        self._sampled_spans: list[tuple[str, range]] = []
        self._head_spans: list[tuple[str, range]] = []
        self._scored: torch.Tensor | None = None

    def load(self, digest: str, file: str) -> None:
        with safe_open(file, "pt", backend="pread") as opened:
            for module in canonical_modules(opened.keys()):
                if (name := last_name(module)) in (EMBEDDING, HEAD):
                    factors = Factors(*map(opened.get_tensor, factor_keys(module)))
                    scale = self._scale if name == EMBEDDING and self._scale else 1
                    self._slots[name].load(digest, factors.times(scale))

    def drop(self, digest: str) -> None:
        for slots in self._slots.values():
            slots.drop(digest)

    def track(self, step: Any) -> None:
        """Note the requests that came and went. Call it before each step."""
        self._token_spans, self._sampled_spans = [], []
        self._drafts = step.scheduled_spec_decode_tokens
        for request_id in step.finished_req_ids:
            self.digests.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            digest = request.lora_request.lora_name if request.lora_request else ""
            if any(digest in slots for slots in self._slots.values()):
                self.digests[request.req_id] = digest

    def apply(
        self, batch: BatchLayout, tokens: TokenRows, ids: torch.Tensor, embeds: torch.Tensor
    ) -> None:
        """Adapt the step's embeddings in place, and note its layout for the head."""
        if not self.digests:
            return
        counts = (1 + len(self._drafts.get(request_id, ())) for request_id in batch.request_ids)
        sampled, embedded = list(accumulate(counts, initial=0)), []
        for at, request_id in enumerate(batch.request_ids):
            if digest := self.digests.get(request_id):
                self._token_spans.append((digest, range(batch.starts[at], batch.starts[at + 1])))
                self._sampled_spans.append((digest, range(sampled[at], sampled[at + 1])))
                embedded.append((digest, tokens.of(batch, at)))
        self.adapt_embeddings(embedded, ids, embeds)

    def adapt_embeddings(
        self, spans: Iterable[tuple[str, Sequence[int]]], ids: torch.Tensor, embeds: torch.Tensor
    ) -> None:
        if EMBEDDING in self._slots:
            for factors, rows in self._slots[EMBEDDING].groups(spans):
                add_to_embeddings(embeds, ids, factors, rows)

    @contextmanager
    def scoring(self, hidden_states: torch.Tensor) -> Iterator[None]:
        """Meanwhile, logits are computed for slices of the step's `hidden_states`."""
        self._scored = hidden_states
        try:
            yield
        finally:
            self._scored = None

    def _hook_head(self, model: Any, processor: Any) -> None:
        compute_logits, project = model.compute_logits, processor._get_logits

        def locate_and_compute(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._head_spans = self._spans_within(hidden)
            try:
                return compute_logits(hidden, *args, **kwargs)
            finally:
                self._head_spans = []

        # Inside the processor, since soft caps and scales come after the head.
        def project_and_adapt(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            logits = project(hidden, *args, **kwargs)
            if logits is not None:
                for factors, rows in self._slots[HEAD].groups(self._head_spans):
                    add_to_logits(logits, hidden, factors, rows)
            return logits

        model.compute_logits, processor._get_logits = locate_and_compute, project_and_adapt

    def _spans_within(self, hidden: torch.Tensor) -> list[tuple[str, range]]:
        first, spans = 0, self._sampled_spans
        if self._scored is not None:
            offset = hidden.storage_offset() - self._scored.storage_offset()
            first, spans = int(offset) // self._scored.stride(0), self._token_spans
        return [
            (digest, range(max(rows.start - first, 0), min(rows.stop - first, len(hidden))))
            for digest, rows in spans
        ]


def _samples_in_batch_order(config: Any) -> bool:
    """Whether each request has one row of logits, and one more for each draft token."""
    speculation = config.speculative_config
    sharded = getattr(config.parallel_config, "enable_batch_sharded_sampling", False)
    return not sharded and (speculation is None or speculation.method == "ngram")


@torch.inference_mode()
def embedding_scale(model: Any, vocabulary: int, device: torch.device) -> float | None:
    """What the model multiplies its table's rows by, as Gemma does. None if it does more."""
    tables = [
        module
        for module in model.modules()
        if isinstance(module, VocabParallelEmbedding)
        and not isinstance(module, ParallelLMHead)
        and module.org_vocab_size == vocabulary
    ]
    if not tables:
        return None
    token_ids = torch.linspace(0, vocabulary - 1, 16, device=device).long()
    rows = VocabParallelEmbedding.forward(tables[0], token_ids).double()
    embeds = model.embed_input_ids(token_ids).double()
    if rows.shape != embeds.shape:
        return None
    scale = (rows * embeds).sum() / (rows * rows).sum()
    return float(scale) if (embeds - scale * rows).norm() <= 0.01 * embeds.norm() else None
