"""Runs the overlay inside vLLM's model runners, in the worker process.

With prompt embeds enabled, a runner embeds each step's tokens into a persistent buffer before
it calls the model or replays a graph. The overlay runs right after that, so it is never compiled
or captured, and its rows land after any embedding scale, where PEFT puts them.
"""

from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput

from adapter_commons.errors import StartupError
from prompt_adapter.overlay import Overlay
from prompt_adapter.placeholders import DIGEST_KEY
from prompt_adapter.spans import BatchLayout, VirtualPrefix, virtual_spans


class RunnerHook:
    def __init__(self, runner: Any, overlay: Overlay) -> None:
        self._overlay = overlay
        self._prefixes: dict[str, VirtualPrefix] = {}
        if getattr(runner, "uses_inputs_embeds", False):
            self._hook_v2(runner.model_state)
        elif getattr(runner, "enable_prompt_embeds", False):
            self._hook_v1(runner)
        else:
            raise StartupError(
                f"vLLM's {type(runner).__name__} has no prompt embeds, which soft prompts need; "
                "use an engine that docs/install.md lists"
            )

    def track(self, step: SchedulerOutput) -> None:
        """Note the requests that came and went. Call it before each step."""
        for request_id in step.finished_req_ids:
            self._prefixes.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            params = request.sampling_params
            if params and params.extra_args and (digest := params.extra_args.get(DIGEST_KEY)):
                length = self._overlay.virtual_tokens(digest)
                self._prefixes[request.req_id] = VirtualPrefix(digest, length)

    def _apply(self, batch: BatchLayout, inputs_embeds: torch.Tensor) -> None:
        self._overlay.apply(virtual_spans(batch, self._prefixes), inputs_embeds)

    def _hook_v2(self, model_state: Any) -> None:
        embed = model_state.prepare_inputs_embeds

        def embed_and_overlay(encoder_inputs: Any, batch: Any, states: Any) -> torch.Tensor:
            inputs_embeds: torch.Tensor = embed(encoder_inputs, batch, states)
            if self._prefixes:
                computed, starts = batch.num_computed_tokens_np, batch.query_start_loc_np
                self._apply(BatchLayout(batch.req_ids, computed, starts), inputs_embeds)
            return inputs_embeds

        model_state.prepare_inputs_embeds = embed_and_overlay

    def _hook_v1(self, runner: Any) -> None:
        preprocess = runner._preprocess

        def preprocess_and_overlay(*args: Any, **kwargs: Any) -> Any:
            inputs = preprocess(*args, **kwargs)
            if self._prefixes:
                batch = runner.input_batch
                computed, starts = batch.num_computed_tokens_cpu, runner.query_start_loc.np
                _input_ids, inputs_embeds, *_ = inputs
                self._apply(BatchLayout(batch.req_ids, computed, starts), inputs_embeds)
            return inputs

        runner._preprocess = preprocess_and_overlay
