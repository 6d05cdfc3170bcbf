"""Which rows of a step's batch are virtual tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from adapter_commons.batch import BatchLayout
from prompt_adapter.placeholders import SOFT_PROMPT_KEY, VirtualTokens


@dataclass(frozen=True, slots=True)
class Span:
    """Rows `first .. first + count` of a soft prompt go to the batch at `batch_row`."""

    digest: str
    first: int
    count: int
    batch_row: int


class SpanFinder:
    """Knows the soft prompt of each request in the worker."""

    def __init__(self) -> None:
        self.requests: dict[str, VirtualTokens] = {}

    def track(self, step: Any) -> None:
        """Note the requests that came and went in a `SchedulerOutput`, before its step."""
        for request_id in step.finished_req_ids:
            self.requests.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            if virtual := VirtualTokens.of(request.sampling_params, SOFT_PROMPT_KEY):
                self.requests[request.req_id] = virtual


def virtual_spans(batch: BatchLayout, requests: Mapping[str, VirtualTokens]) -> Iterator[Span]:
    """A chunk, a cache hit or a preemption can start or end a step inside the virtual tokens."""
    for index, request_id in enumerate(batch.request_ids):
        virtual = requests.get(request_id)
        if virtual is None or batch.computed[index] >= virtual.length:
            continue
        first, start = int(batch.computed[index]), int(batch.starts[index])
        count = min(virtual.length - first, int(batch.starts[index + 1]) - start)
        yield Span(virtual.digest, first, count, start)
