"""Looks a request's tokens up in its own embedding table. Needs only torch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from adapter_commons.batch import BatchLayout, TokenRows, device_indices

# The key in `SamplingParams.extra_args` that holds a table's digest.
TABLE_KEY = "adapter_server_table"


class Tables:
    """`slots` is `[count, vocabulary, width]`. The API process loads no more than fit."""

    def __init__(self, slots: torch.Tensor, scale: float) -> None:
        self._free = list(slots)
        self._scale = scale
        self._loaded: dict[str, torch.Tensor] = {}
        self._requests: dict[str, str] = {}

    def load(self, digest: str, table: torch.Tensor) -> None:
        self._free[-1].copy_(table * self._scale)
        self._loaded[digest] = self._free.pop()

    def drop(self, digest: str) -> None:
        if digest in self._loaded:
            self._free.append(self._loaded.pop(digest))

    def track(self, step: Any) -> None:
        """Note the requests that came and went in a `SchedulerOutput`, before its step."""
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            params = request.sampling_params
            if params and (digest := (params.extra_args or {}).get(TABLE_KEY)):
                self._requests[request.req_id] = digest

    def apply(
        self, batch: BatchLayout, tokens: TokenRows, ids: torch.Tensor, embeds: torch.Tensor
    ) -> None:
        rows: dict[str, list[int]] = defaultdict(list)
        for index, request_id in enumerate(batch.request_ids if self._requests else ()):
            if digest := self._requests.get(request_id):
                rows[digest] += tokens.of(batch, index)
        for digest, indices in rows.items():
            self.look_up(digest, indices, ids, embeds)

    def look_up(
        self, digest: str, rows: Sequence[int], ids: torch.Tensor, embeds: torch.Tensor
    ) -> None:
        """`embeds[row] = table[ids[row]]` for each of `rows`, in place."""
        picked = device_indices(rows, embeds.device)
        found = self._loaded[digest].index_select(0, ids.index_select(0, picked))
        embeds.index_copy_(0, picked, found)
