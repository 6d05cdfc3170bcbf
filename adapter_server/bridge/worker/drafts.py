"""Keeps the tokens that adapters add away from a draft model, which has no rows for them.

A draft model runs without any adapter. It only proposes, so whatever it reads changes no answer.
"""

from typing import Any

import torch
from vllm.config import SpeculativeConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from adapter_server.bridge.contract import worker as patches


def allow_a_narrower_draft() -> None:
    """The API process has compared the two vocabularies, before ours was widened."""
    patches.SAME_VOCABULARY.set(SpeculativeConfig, lambda _: None)


def draft_added_tokens_as_the_last(draft: torch.nn.Module) -> None:
    for table in draft.modules():
        if isinstance(table, VocabParallelEmbedding) and not isinstance(table, ParallelLMHead):
            _clamp_ids(table, table.org_vocab_size - 1)


def _clamp_ids(table: Any, last: int) -> None:
    @patches.LOOK_UP.around(table)
    def look_up_known(look_up: Any, ids: torch.Tensor) -> Any:
        return look_up(ids.clamp(max=last))
