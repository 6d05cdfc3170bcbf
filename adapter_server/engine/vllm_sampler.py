"""Mends the places where the V1 runner's sampler lets one request harm another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from adapter_commons.batch import device_indices


def mend_sampler(runner: Any) -> None:
    _gather_row_by_row(runner)
    if runner.speculative_config:
        _mend_speculation(runner.device)


def _mend_speculation(device: torch.device) -> None:
    # vLLM 0.35 has neither this module nor the V1 runner.
    from vllm.v1.sample import rejection_sampler

    constrain = rejection_sampler.apply_sampling_constraints

    def constrain_any(logits: torch.Tensor, *args: Any) -> Any:
        """`top_k` would kill the engine in a step that has no draft."""
        return constrain(logits, *args) if len(logits) else logits

    rejection_sampler.apply_sampling_constraints = constrain_any
    if device.type == "cpu":
        rejection_sampler.expand_batch_to_tokens = _for_each_draft


def _for_each_draft(
    values: torch.Tensor, ends: torch.Tensor, _: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """vLLM's CPU kernel fills a copy, so that drafts would get a temperature of stray memory."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


def _gather_row_by_row(runner: Any) -> None:
    """vLLM gives a whole batch either top logprobs or those of `logprob_token_ids`."""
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
