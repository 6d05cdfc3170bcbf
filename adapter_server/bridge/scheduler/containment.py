"""vLLM's scheduler, changed so that no request harms another. It runs in the engine's process."""

import multiprocessing
import os
import signal
import threading
import time
import uuid
from copy import copy
from typing import Any

from vllm.sampling_params import SamplingType
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from adapter_server.bridge import messages
from adapter_server.bridge.blocks import clear_new_blocks
from adapter_server.bridge.contract.scheduler import TWO_RUNNERS
from adapter_server.bridge.engine_log import watch_vllm_log
from adapter_server.bridge.scheduler import sharing
from adapter_server.bridge.scheduler.fairness import FairScheduler
from adapter_server.bridge.scheduler.grammars import separate_grammars
from adapter_server.bridge.scheduler.salted_tokens import salt_tokens
from adapter_server.bridge.temperatures import allow_high_temperatures
from adapter_server.log import log_events

_EXIT_SECONDS = 10


def make_scheduler(*, vllm_config: Any, **options: Any) -> Any:
    """Stands where vLLM expects a class, and extends the one that it would have taken."""
    theirs = copy(vllm_config.scheduler_config)
    theirs.scheduler_cls = vllm_config.additional_config[messages.SCHEDULER_KEY]
    base = theirs.get_scheduler_cls()
    log_events()
    watch_vllm_log()
    clear_new_blocks()
    allow_high_temperatures()
    sharing.share_blocks_before_invocations()
    messages.widen(vllm_config)
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    return type(base.__name__, (_ContainingScheduler, base), {})(vllm_config=vllm_config, **options)


def _exit_after(parent: Any) -> None:
    """A killed HTTP process cannot stop its engine, which would keep the device for good."""
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_EXIT_SECONDS)
    os._exit(1)


class _ContainingScheduler(FairScheduler):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        separate_grammars(self.structured_output_manager)
        sharing.read_cache_up_to_scores(self.kv_cache_manager)
        sharing.keep_ends_of_shared_contexts(self.kv_cache_manager, self.block_size)
        salt_tokens(self.connector, self.vllm_config.kv_transfer_config, self.requests)
        self._is_v2 = not TWO_RUNNERS.applies or self.use_v2_model_runner
        # The ids of the requests that have overflowed once, and run again on blocks of their own.
        self._suspects: set[str] = set()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not self.num_spec_tokens:
            return super().schedule(*args, **kwargs)
        plain = [request for request in self.requests.values() if self._takes_no_drafts(request)]
        # vLLM 0.32's V2 runner ignores `logprob_token_ids` in a step with any draft.
        if self._is_v2 and any(r.sampling_params.logprob_token_ids for r in plain):
            plain = list(self.requests.values())
        for request in plain:
            request.spec_token_ids = []
        lookup = self.dynamic_sd_lookup  # type: ignore[has-type]
        if plain and lookup is None:
            # With this table, vLLM gives no made-up drafts to a request that has just come.
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (len(self.requests) + 1)
        try:
            return super().schedule(*args, **kwargs)
        finally:
            self.dynamic_sd_lookup = lookup

    def update_from_output(self, step: Any, results: Any) -> Any:
        counts = results.num_nans_in_logits or {}
        ended = [
            request
            for request_id, count in counts.items()
            if count and (request := self._after_overflow(request_id, step))
        ]
        bad_grammars = set(self.grammar_compile_error_reqs)
        # Our worker put these there, and vLLM would take their requests for its pooling ones.
        vectors = dict(zip(results.req_ids, results.pooler_output or (), strict=False))
        results.pooler_output = None
        sharing.drop_unasked_scores(results.prompt_logprobs_dict, self.requests)
        by_client = super().update_from_output(step, results)
        for outputs in by_client.values():
            for output in outputs.outputs:
                if output.finish_reason == FinishReason.ERROR:
                    _explain(output, bad_grammars)
                elif vectors and (vector := vectors.get(output.request_id)):
                    output.stop_reason = vector
        for request in ended:
            error = {"finish_reason": FinishReason.ERROR, "stop_reason": messages.OVERFLOW}
            outputs = by_client.setdefault(request.client_index, EngineCoreOutputs())
            outputs.outputs.append(EngineCoreOutput(request.request_id, [], **error))
        if self._suspects:
            self._suspects = {suspect for suspect in self._suspects if suspect in self.requests}
        return by_client

    def _try_schedule_encoder_inputs(
        self, request: Any, computed: int, count: int, *args: Any, **kwargs: Any
    ) -> Any:
        """vLLM keeps an image in one step, unless a cache hit has ended inside it."""
        config = self.scheduler_config
        for feature in request.mm_features if config.disable_chunked_mm_input else ():
            start, length = feature.mm_position.offset, feature.mm_position.length
            if start <= computed and computed + count < start + length:
                count = 0
            # With a lower threshold, the image would never fit a step beside another request.
            if 0 < config.long_prefill_token_threshold < length:
                config.long_prefill_token_threshold = length
        return super()._try_schedule_encoder_inputs(request, computed, count, *args, **kwargs)

    def _takes_no_drafts(self, request: Any) -> bool:
        """Whether a seeded request gets drafts depends on the crowd, and so would its tokens."""
        params = request.sampling_params
        return params is not None and bool(
            params.sampling_type == SamplingType.RANDOM_SEED
            or request.request_id in self._suspects
            or (self._is_v2 and params.logprob_token_ids)
        )

    def _after_overflow(self, request_id: str, step: Any) -> Any:
        """Returns the request if it is ended.

        The fault may not be its own: a NaN spoils the earlier tokens of its prefill, whose blocks
        others find in the prefix cache. It may also lie in a draft. So it gets a second run.
        """
        request = self.requests.get(request_id)
        if request is None or request.is_finished():
            return None
        if request.num_stale_output_tokens and request.drop_stale_output:
            return None  # A step that was under way when its second run began.
        groups = self.kv_cache_manager.get_block_ids(request_id)
        self.kv_cache_manager.evict_blocks({block for group in groups for block in group})
        # Prompt logprobs are sent only once, but such a request has not read the prefix cache.
        # If it has, for `score_from`, the API process sends it again.
        is_own = request.sampling_params.skip_reading_prefix_cache
        if request_id in self._suspects or (
            is_own and request_id not in step.scheduled_spec_decode_tokens
        ):
            self.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
            return request
        self._suspects.add(request_id)
        request.cache_salt = uuid.uuid4().hex
        # A KV connector may keep the keys that it has made, and would offer the same blocks.
        sharing.BAN.set(request, sharing.BANNED)
        request.block_hashes.clear()
        request.update_block_hashes()
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
            getattr(self, "prev_step_scheduled_req_ids", set()).discard(request_id)
        else:
            request.drop_stale_output = True
        return None


def _explain(output: Any, bad_grammars: set[str]) -> None:
    if output.request_id in bad_grammars:
        output.stop_reason = messages.BAD_GRAMMAR
    elif output.new_token_ids:  # vLLM hands on the token that the grammar refused.
        if output.stop_reason != messages.SLOW_GRAMMAR:
            output.stop_reason = messages.DEAD_END
        output.new_token_ids, output.new_logprobs = [], None
