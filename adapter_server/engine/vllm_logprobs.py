"""Keeps one request's `logprob_token_ids` from replacing the top logprobs of its neighbours.

The V1 runner gathers one kind or the other for a whole batch, and under speculation only the top.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from adapter_commons.batch import device_indices


def gather_row_by_row(runner: Any) -> None:
    sample = runner._sample

    def sample_and_gather(logits: torch.Tensor, drafts: Any) -> Any:
        batch = runner.input_batch
        plain = batch.sampling_metadata
        if not (wanted := plain.logprob_token_ids):
            return sample(logits, drafts)
        columns = max(plain.max_num_logprobs or 0, *map(len, wanted.values()))
        gather = runner.sampler.gather_logprobs

        def gather_and_override(logprobs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            found = gather(logprobs, *args, **kwargs)
            _override(found, logprobs, wanted, len(logprobs) // batch.num_reqs)
            return found

        batch.sampling_metadata = replace(plain, logprob_token_ids=None, max_num_logprobs=columns)
        runner.sampler.gather_logprobs = gather_and_override
        try:
            return sample(logits, drafts)
        finally:
            batch.sampling_metadata = plain
            del runner.sampler.gather_logprobs

    runner._sample = sample_and_gather


def _override(
    found: Any, logprobs: torch.Tensor, wanted: Mapping[int, list[int]], rows_each: int
) -> None:
    """The first column of `found` is the sampled token's."""
    for request, token_ids in wanted.items():
        rows = slice(request * rows_each, (request + 1) * rows_each)
        columns, ids = slice(1, 1 + len(token_ids)), device_indices(token_ids, logprobs.device)
        found.logprob_token_ids[rows, columns] = ids
        found.logprobs[rows, columns] = logprobs[rows, ids]
