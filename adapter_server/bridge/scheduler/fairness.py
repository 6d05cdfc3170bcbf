"""vLLM's scheduler, changed so that tenants share each step. It runs in the engine's process."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.request_queue import FCFSRequestQueue, SchedulingPolicy
from vllm.v1.request import RequestStatus

from adapter_commons.admission.shares import Load, Plan, Sequence, Shares, StepRoom
from adapter_commons.admission.steps import StepTimes
from adapter_commons.admission.throttle import ActiveTenants
from adapter_server.bridge.messages import tenant_in

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Base
else:
    _Base = object

# A newcomer waits for the step that is under way. So while several tenants are present, a step
# reads only this part of its usual prompt tokens.
_PART_OF_A_STEP, _MIN_PROMPT_TOKENS = 8, 64
# Attention doubles a token's cost once the tokens before it are this many times the model's width.
_WIDTHS_TO_DOUBLE = 6
# A prompt that is scored also has the logits of every token computed and ranked.
_COST_OF_SCORING = 3
_OVERDUE_SECONDS = 10


class FairScheduler(_Base):
    """vLLM's own rules hold within a tenant, and whenever a tenant is alone."""

    waiting: Any
    policy: Any
    max_num_scheduled_tokens: int

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._shares, self._active_tenants, self._has_tenants = Shares(), ActiveTenants(), False
        # When each step that is under way was planned, and whether it reads prompts.
        self._times, self._planned = StepTimes(), dict[int, tuple[float, bool]]()
        alignment = getattr(self, "prefill_chunk_alignment", None) or 0
        if self.need_mamba_block_aligned_split:
            # vLLM rounds such a model's chunks down to whole blocks, which may leave nothing.
            alignment = max(alignment, self.block_size, self.cache_config.block_size)
        self._least_prompt_tokens = _MIN_PROMPT_TOKENS + alignment

    def add_request(self, request: Any) -> None:
        self._has_tenants |= bool(tenant_in(request.sampling_params))
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step = self._schedule_in_shares(*args, **kwargs)
        if counts := step.num_scheduled_tokens.values():
            self._planned[id(step)] = time.monotonic(), max(counts) > 1 + self.num_spec_tokens
        return step

    def update_from_output(self, step: Any, results: Any) -> Any:
        if planned := self._planned.pop(id(step), None):
            decodes = len(step.num_scheduled_tokens)
            self._times.note(planned[0], time.monotonic(), decodes, reads_prompts=planned[1])
        return super().update_from_output(step, results)

    def _schedule_in_shares(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._has_tenants and (loads := self._contended_loads())):
            return super().schedule(*args, **kwargs)
        room = self._room()
        plan = self._shares.plan(loads, room, self.current_step + 1)
        for each in plan.pushed_out:
            self.running.remove(each.request)
            self._preempt_request(each.request, time.monotonic(), self.requires_kv_delivery)
        for request in (each.request for each in plan.resting):
            request.next_decode_eligible_step = max(
                request.next_decode_eligible_step, self.current_step + 2
            )
        # A prompt would otherwise use up the tokens that are meant for the sequences behind it.
        self.running.sort(key=lambda request: request.is_prefill_chunk)
        with self._offering(plan, self._token_budget(plan, room)):
            return super().schedule(*args, **kwargs)

    def _contended_loads(self) -> dict[str, Load]:
        """Empty if there is nothing to share out."""
        has_work = self.waiting or any(request.is_prefill_chunk for request in self.running)
        is_long = len(self.running) > self._times.decodes
        if not (has_work or is_long) or self.pause_state != PauseState.UNPAUSED:
            return {}
        tenants = {tenant_in(request.sampling_params) for request in self.requests.values()}
        for tenant in tenants:
            self._active_tenants.note(tenant)
        if not self._active_tenants.has_others(tenants.pop()):
            return {}
        loads: dict[str, Load] = defaultdict(Load)
        overdue = time.time() - _OVERDUE_SECONDS
        for request in (*self.running, *filter(_is_ready, self.waiting)):
            load = loads[tenant_in(request.sampling_params)]
            is_running = request.status == RequestStatus.RUNNING
            is_reading = request.is_prefill_chunk or not is_running
            sequence = Sequence(
                tokens=-(-(request.num_tokens + 1) // self.block_size) * self.block_size,
                unread=max(request.num_tokens - request.num_computed_tokens, 1) * is_reading,
                lora=request.lora_request.lora_int_id if request.lora_request else 0,
                is_overdue=request.arrival_time < overdue,
                request=request,
            )
            (load.running if is_running else load.waiting).append(sequence)
        return loads

    def _room(self) -> StepRoom:
        cache = self.kv_cache_manager
        # A model with several kinds of layers takes a block from each group.
        free_blocks = cache.block_pool.get_num_free_blocks() // max(cache.num_kv_cache_groups, 1)
        return StepRoom(
            seats=self.max_num_active_reqs,
            loras=self.lora_config.max_loras if self.lora_config else 0,
            prompt_tokens=max(
                self.max_num_scheduled_tokens // _PART_OF_A_STEP, self._least_prompt_tokens
            ),
            free_tokens=free_blocks * self.block_size,
            decodes=self._times.decodes,
        )

    def _token_budget(self, plan: Plan, room: StepRoom) -> int:
        resting = {each.request for each in plan.resting}
        active = [request for request in self.running if request not in resting]
        reading = [request for request in active if request.is_prefill_chunk]
        decoding = (len(active) - len(reading)) * (1 + self.num_spec_tokens)
        reading += [each.request for each in plan.offered]
        # An image, or a prompt that cannot be split, might never fit into a shorter step.
        if any(r.mm_features for r in reading) or not self.scheduler_config.enable_chunked_prefill:
            return self.max_num_scheduled_tokens
        depth = max((request.num_computed_tokens for request in reading), default=0)
        cost = 1 + depth / (_WIDTHS_TO_DOUBLE * self.vllm_config.model_config.get_hidden_size())
        if any(request.sampling_params.prompt_logprobs is not None for request in reading):
            cost *= _COST_OF_SCORING
        prompt_tokens = max(int(room.prompt_tokens / cost), self._least_prompt_tokens)
        return int(min(decoding + prompt_tokens, self.max_num_scheduled_tokens))

    @contextmanager
    def _offering(self, plan: Plan, token_budget: int) -> Iterator[None]:
        """vLLM sees only what is offered, and no request's `priority` outranks another tenant."""
        queue, policy, budget = self.waiting, self.policy, self.max_num_scheduled_tokens
        offered = [each.request for each in plan.offered]
        queue.remove_requests(offered)
        self.waiting, self.policy = FCFSRequestQueue(offered), SchedulingPolicy.FCFS
        self.max_num_scheduled_tokens = token_budget
        try:
            yield
        finally:
            queue.prepend_requests(list(self.waiting)[::-1])
            self.waiting, self.policy, self.max_num_scheduled_tokens = queue, policy, budget


def _is_ready(request: Any) -> bool:
    if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
        return request.structured_output_request.grammar is not None
    return True
