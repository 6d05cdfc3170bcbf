"""Mends the places where the V1 runner's sampler lets one request harm another."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from adapter_commons.worker.device_slots import device_indices
from adapter_server.bridge.contract import worker as patches


def mend_sampler(runner: Any) -> None:
    from vllm.v1.sample import rejection_sampler

    patches.V1_SAMPLE.around(runner)(partial(_sample_and_gather, runner))

    @patches.V1_CONSTRAIN.around(rejection_sampler)
    def constrain_any(constrain: Any, logits: torch.Tensor, *args: Any) -> Any:
        return constrain(logits, *args) if len(logits) else logits


def mend_cpu_sampler() -> None:
    from vllm.v1.sample import rejection_sampler, sampler

    patches.V1_EXPAND.set(rejection_sampler, _for_each_draft)
    patches.V1_RANK.set(sampler, lambda x, values: (x >= values).sum(-1, dtype=torch.int32))


def _for_each_draft(
    values: torch.Tensor, ends: torch.Tensor, _: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


def _sample_and_gather(runner: Any, sample: Any, logits: torch.Tensor, drafts: Any) -> Any:
    batch = runner.input_batch
    plain = batch.sampling_metadata
    if not (wanted := plain.logprob_token_ids):
        return sample(logits, drafts)

    def gather_and_override(gather: Any, logprobs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        found = gather(logprobs, *args, **kwargs)
        _override(found, logprobs, wanted, len(logprobs) // batch.num_reqs)
        return found

    columns = max(plain.max_num_logprobs or 0, *map(len, wanted.values()))
    batch.sampling_metadata = replace(plain, logprob_token_ids=None, max_num_logprobs=columns)
    try:
        with patches.V1_GATHER.during(runner.sampler, gather_and_override):
            return sample(logits, drafts)
    finally:
        batch.sampling_metadata = plain


def _override(
    found: Any, logprobs: torch.Tensor, wanted: Mapping[int, list[int]], rows_each: int
) -> None:
    """The first column of `found` is the sampled token's."""
    for request, token_ids in wanted.items():
        rows = slice(request * rows_each, (request + 1) * rows_each)
        columns, ids = slice(1, 1 + len(token_ids)), device_indices(token_ids, logprobs.device)
        found.logprob_token_ids[rows, columns] = ids
        found.logprobs[rows, columns] = logprobs[rows, ids]
