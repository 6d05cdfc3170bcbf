"""Averages the hidden states that embedders' requests ask for, over as many steps as they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput

from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.vectors import as_stop_reason, first_pooled


@dataclass
class _Mean:
    positions: range
    # The sum of the first `count` of them.
    total: torch.Tensor | None = None
    count: int = 0


class Pooler:
    def __init__(self) -> None:
        self._means: dict[str, _Mean] = {}
        # For the step that is under way: each request's rows that count.
        self.rows: dict[str, range] = {}

    def track(self, output: Any) -> None:
        """Notes the requests that came and went in a `SchedulerOutput`, before its step."""
        self.rows = {}
        for request_id in output.finished_req_ids:
            self._means.pop(request_id, None)
        for request in output.scheduled_new_reqs:
            if (first := first_pooled(request.sampling_params)) is not None:
                self._means[request.req_id] = _Mean(range(first, len(request.prompt_token_ids)))

    def plan(self, ids: Sequence[str], computed: Sequence[int], starts: Sequence[int]) -> None:
        """The arguments are those of an `Edit`."""
        self.rows = {}
        for at, request_id in enumerate(ids if self._means else ()):
            if not (mean := self._means.get(request_id)):
                continue
            offset = int(starts[at]) - int(computed[at])
            first = max(int(computed[at]), mean.positions.start)
            if first == mean.positions.start:  # Also after a preemption.
                mean.total, mean.count = None, 0
            rows = range(first + offset, min(int(starts[at + 1]), mean.positions.stop + offset))
            # A request that has skipped a position gets no vector, and so an error.
            if rows and first == mean.positions.start + mean.count:
                self.rows[request_id] = rows

    @torch.inference_mode()
    def pool(self, hidden: torch.Tensor) -> dict[str, tuple[torch.Tensor, int]]:
        """The sums that this step completes, on their way to the host, with their counts."""
        done = {}
        for request_id, rows in self.rows.items():
            mean, own = self._means[request_id], hidden[rows.start : rows.stop]
            is_one = len(mean.positions) == 1
            total = own[0] if is_one else own.sum(0, dtype=torch.float32)
            mean.total = total if mean.total is None else mean.total + total
            mean.count += len(rows)
            if mean.count == len(mean.positions):
                done[request_id], mean.total = mean.total, None
        if not done:
            return {}
        sums = torch.stack([*done.values()]).float().to("cpu", non_blocking=True)
        return {id: (row, self._means[id].count) for id, row in zip(done, sums, strict=True)}


def with_vectors(output: Any, sums: dict[str, tuple[torch.Tensor, int]]) -> Any:
    """Puts them into a runner's output, for our scheduler.

    They have reached the host by the time that the sampled tokens have, which were copied later.
    """
    if isinstance(output, AsyncModelRunnerOutput):
        patches.LATE_OUTPUT.around(output)(lambda get: with_vectors(get(), sums))
        return output
    means = {id: (total.numpy() / count).tobytes() for id, (total, count) in sums.items()}
    output.pooler_output = [
        as_stop_reason(means[id]) if id in means else None for id in output.req_ids
    ]
    return output
