"""Where each request's tokens lie in an engine step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """Request `i` has `computed[i]` tokens cached and owns rows `starts[i] .. starts[i + 1]`."""

    request_ids: Sequence[str]
    computed: Sequence[int]
    starts: Sequence[int]


class TokenRows:
    """Tells the rows that stand for token ids from those that a client sent as embeddings."""

    def __init__(self) -> None:
        self._is_token: dict[str, Sequence[bool]] = {}

    def track(self, step: Any) -> None:
        """Note the requests that came and went in a `SchedulerOutput`, before its step."""
        for request_id in step.finished_req_ids:
            self._is_token.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            if request.prompt_is_token_ids:
                self._is_token[request.req_id] = request.prompt_is_token_ids

    def of(self, batch: BatchLayout, index: int) -> Sequence[int]:
        rows = range(batch.starts[index], batch.starts[index + 1])
        first = int(batch.computed[index])
        in_prompt = self._is_token.get(batch.request_ids[index], ())[first : first + len(rows)]
        return [*compress(rows, in_prompt), *rows[len(in_prompt) :]] if in_prompt else rows


def host_copy(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A contiguous copy that `device` can read without blocking. Never write to it."""
    return torch.empty(tensor.shape, dtype=dtype, pin_memory=device.type == "cuda").copy_(tensor)


def device_indices(indices: Sequence[int], device: torch.device) -> torch.Tensor:
    """Does not wait for the device."""
    host = torch.tensor(indices, dtype=torch.int64, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
