"""Finds the requests whose logits have overflowed in a step, in the worker process.

It tells the scheduler through vLLM's `num_nans_in_logits`.
"""

import torch

# Temperature and penalties must not be able to make a logit infinite.
_LARGEST_LOGIT = 1e20
# Every vocabulary has these. Later ones may be masked.
_SHARED_COLUMNS = 256


class OverflowWatch:
    def __init__(self) -> None:
        self._has_input = torch.empty(0)

    def note(self, embeds: torch.Tensor) -> None:
        """Call it with each step's input, before the model may overwrite that."""
        self._has_input = embeds.any(-1)

    def broken(self, rows: torch.Tensor, ends: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """For each request. Its `rows` end before `ends[i]`, and its inputs before `starts[i + 1]`.

        Rows that are not finite become zeros, since no sampler is safe with them.
        """
        low, high = rows[:, :_SHARED_COLUMNS].amin(-1), rows.amax(-1)
        # A CPU need not wait for these numbers, and the many small operations below are slow there.
        if rows.is_cpu and all(map(_is_sound, low.tolist(), high.tolist())):
            return torch.zeros(len(ends), dtype=torch.bool)
        is_wild = ~(high.float().abs() < _LARGEST_LOGIT)
        if not rows.is_cpu or is_wild.any():
            rows.masked_fill_(is_wild[:, None], 0)
        # A norm whose sum of squares overflows gives zeros, and so equal logits. So does an input
        # of zeros, such as a padding token, which is no fault.
        has_input = self._has_input[starts[1 : len(ends) + 1] - 1]
        return _any_in_each(is_wild, ends) | (_any_in_each(low == high, ends) & has_input)


def _is_sound(low: float, high: float) -> bool:
    return low < high and abs(high) < _LARGEST_LOGIT


def _any_in_each(flags: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    if len(flags) == len(ends):
        return flags
    so_far = flags.cumsum(0)[ends - 1]
    return so_far.diff(prepend=so_far.new_zeros(1)) > 0
