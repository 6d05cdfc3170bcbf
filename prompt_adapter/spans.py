"""Which rows of a step's batch are virtual tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class VirtualPrefix:
    """The soft prompt in front of one request."""

    digest: str
    length: int


@dataclass(frozen=True, slots=True)
class Span:
    """Rows `first .. first + count` of a soft prompt go to the batch at `batch_row`."""

    digest: str
    first: int
    count: int
    batch_row: int


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """Request `i` has `computed[i]` tokens cached and owns rows `starts[i] .. starts[i + 1]`."""

    request_ids: Sequence[str]
    computed: Sequence[int]
    starts: Sequence[int]


def virtual_spans(batch: BatchLayout, prefixes: Mapping[str, VirtualPrefix]) -> Iterator[Span]:
    """A chunk, a cache hit or a preemption can start or end a step inside the virtual tokens."""
    for index, request_id in enumerate(batch.request_ids):
        prefix = prefixes.get(request_id)
        if prefix is None or batch.computed[index] >= prefix.length:
            continue
        first, start = int(batch.computed[index]), int(batch.starts[index])
        count = min(prefix.length - first, int(batch.starts[index + 1]) - start)
        yield Span(prefix.digest, first, count, start)
