"""Finds the requests whose logits have overflowed in a step, in the worker process.

It tells the scheduler through vLLM's `num_nans_in_logits`. vLLM's own count is of no use: it misses
overflows that make no NaN, and under speculation it blames the wrong request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from adapter_commons.batch import device_indices

# Temperature and penalties must not be able to make a logit infinite.
_LARGEST_LOGIT = 1e20


class OverflowWatch:
    def __init__(self) -> None:
        # The step's input embeddings.
        self.embeds = torch.empty(0)

    def attach(self, runner: Any, model: Any) -> None:
        """Call it after the warm-up, whose made-up rows would look broken."""
        if hasattr(runner, "req_states"):
            self._attach_to_v2(runner, model)
        else:
            self._attach_to_v1(runner)

    def _broken(self, rows: torch.Tensor, ends: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """For each request. Its `rows` end before `ends[i]`, and its inputs before `starts[i + 1]`.

        Rows that are not finite become zeros, since no sampler is safe with them.
        """
        low, high = rows.amin(-1), rows.amax(-1)
        is_wild = ~(high.float().abs() < _LARGEST_LOGIT)
        if not rows.is_cpu or is_wild.any():
            rows.masked_fill_(is_wild[:, None], 0)
        # A norm whose sum of squares overflows gives zeros, and so equal logits. So does an input
        # of zeros, such as a padding token, which is no fault.
        has_input = self.embeds[starts[1 : len(ends) + 1] - 1].ne(0).any(-1)
        return _any_in_each(is_wild, ends) | (_any_in_each(low == high, ends) & has_input)

    def _attach_to_v1(self, runner: Any) -> None:
        sample_tokens, keep_books = runner.sample_tokens, runner._bookkeeping_sync
        broken = torch.empty(0)

        def check_and_sample(grammars: Any) -> Any:
            nonlocal broken
            if (state := runner.execute_model_state) is None:
                return sample_tokens(grammars)
            batch, drafts = runner.input_batch, state.spec_decode_metadata
            ends = drafts.cu_num_sampled_tokens if drafts else _one_each(state.logits)
            broken = self._broken(state.logits, ends, runner.query_start_loc.gpu)
            unfinished = runner.discard_request_mask.np[: batch.num_reqs].nonzero()[0].tolist()
            if unfinished:
                broken[device_indices(unfinished, broken.device)] = False
            unused = unfinished + (broken.nonzero().flatten().tolist() if batch.generators else [])
            with _without(batch.generators, unused):
                return sample_tokens(grammars)

        def keep_books_and_report(*args: Any) -> tuple[Any, ...]:
            rest = keep_books(*args)[2:]
            if runner.use_async_scheduling:
                return {}, broken.int(), *rest
            counts = dict(zip(runner.input_batch.req_ids, broken.int().tolist(), strict=True))
            return counts, None, *rest

        runner.sample_tokens, runner._bookkeeping_sync = check_and_sample, keep_books_and_report

    def _attach_to_v2(self, runner: Any, model: Any) -> None:
        sample, compute_logits = runner.sample, model.compute_logits
        # The batch whose logits come next. Prompt logprobs and drafts have none.
        sampled: list[Any] = []
        broken = torch.empty(0)

        def check(rows: torch.Tensor) -> None:
            nonlocal broken
            batch = sampled.pop()
            broken = self._broken(rows, batch.cu_num_logits[1:], batch.query_start_loc)

        def compute_and_check(*args: Any, **kwargs: Any) -> Any:
            logits = compute_logits(*args, **kwargs)
            if sampled:
                check(logits)
            return logits

        def sample_and_report(hidden_states: torch.Tensor, batch: Any, grammars: Any) -> Any:
            sampled[:] = [batch]
            output, num_sampled, *rest = sample(hidden_states, batch, grammars)
            if sampled:  # With batch-sharded sampling, no rank has all the logits.
                check(hidden_states[batch.logits_indices])
            # A prefill that is not finished samples nothing.
            output.num_nans = (broken & (num_sampled > 0)).int()
            return output, num_sampled, *rest

        runner.sample, model.compute_logits = sample_and_report, compute_and_check


def _one_each(rows: torch.Tensor) -> torch.Tensor:
    return torch.arange(1, len(rows) + 1, device=rows.device)


def _any_in_each(flags: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    if len(flags) == len(ends):
        return flags
    so_far = flags.cumsum(0)[ends - 1]
    return so_far.diff(prepend=so_far.new_zeros(1)) > 0


@contextmanager
def _without(generators: dict[int, Any], rows: list[int]) -> Iterator[None]:
    """A token that is thrown away must not use up a seeded request's random numbers.

    vLLM would rewind the generator instead, which kills the engine on a CPU.
    """
    taken = {row: generators.pop(row) for row in rows if row in generators}
    try:
        yield
    finally:
        generators.update(taken)
