"""Makes the one record of a step that every kind reads, from what vLLM's scheduler has sent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.holder import Holder
from adapter_commons.worker.step import Segment, Stamps, Step
from adapter_server.bridge.messages import stamps_in
from adapter_server.bridge.worker.images import token_positions, treat_like_text

# A runner's batch: request `i` has `computed[i]` positions behind it, and its rows start at
# `starts[i]`. Then come the step's token ids and embeddings.
Edit = Callable[[Sequence[str], Sequence[int], Sequence[int], torch.Tensor, torch.Tensor], None]


class StepReader:
    def __init__(self, holders: Mapping[Kind, Holder]) -> None:
        self._holders = holders
        self._requests: dict[str, tuple[Stamps, Sequence[bool]]] = {}
        # By request, the draft tokens of the step.
        self.drafts: Mapping[str, Sequence[int]] = {}

    def track(self, output: Any) -> None:
        """Notes the requests that came and went in a `SchedulerOutput`, before its step."""
        self.drafts = output.scheduled_spec_decode_tokens
        for request_id in output.finished_req_ids:
            self._requests.pop(request_id, None)
        for request in output.scheduled_new_reqs:
            stamps = stamps_in(request.sampling_params)
            if Kind.SOFT_PROMPT in stamps:
                treat_like_text(request)
            if any(s.start or self._holders[k].needs_steps(s.digest) for k, s in stamps.items()):
                self._requests[request.req_id] = stamps, token_positions(request)

    def step(
        self,
        request_ids: Sequence[str],
        computed: Sequence[int],
        starts: Sequence[int],
        ids: torch.Tensor,
        embeds: torch.Tensor,
    ) -> Step:
        segments, sampled = [], range(0)
        for at, request_id in enumerate(request_ids if self._requests else ()):
            sampled = range(sampled.stop, sampled.stop + 1 + len(self.drafts.get(request_id, ())))
            if known := self._requests.get(request_id):
                rows = range(starts[at], starts[at + 1])
                segments.append(Segment(known[0], rows, int(computed[at]), sampled, known[1]))
        return Step(segments, ids, embeds)
