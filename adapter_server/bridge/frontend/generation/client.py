"""The one place that every generating route passes on its way to the engine."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from copy import copy
from functools import partial
from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from adapter_commons.errors import OverflowedError, RequestError
from adapter_commons.identity.callers import PYTHON
from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.bridge.frontend.generation.fan_out import Outputs, fan_out
from adapter_server.bridge.frontend.generation.meter import meter_sequences, metered
from adapter_server.bridge.frontend.generation.outcomes import Outcomes
from adapter_server.bridge.frontend.generation.params import ParamsCheck
from adapter_server.bridge.frontend.generation.reply_size import reply_size
from adapter_server.bridge.frontend.generation.request import (
    EngineInput,
    stamped,
    text_ids,
    with_ids_for_embeds,
    without_placeholders,
)
from adapter_server.bridge.frontend.generation.ticket import Ticket
from adapter_server.bridge.frontend.generation.vocabulary import (
    Vocabularies,
    Vocabulary,
    choose_vocabulary,
)
from adapter_server.bridge.frontend.pauses import Pauses
from adapter_server.bridge.frontend.rpc import EngineWorkers
from adapter_server.bridge.temperatures import MAX_TEMPERATURE
from adapter_server.http.context import Context, current_context
from adapter_server.manager import AdapterManager
from adapter_server.serving.lease import Lease
from adapter_server.tenants.sequences import Window

Emit = Callable[[RequestOutput], None]


class AdapterEngineClient:
    """vLLM's `EngineClient`, with a `generate` that takes a `Ticket` for `lora_request`."""

    def __init__(
        self,
        workers: EngineWorkers,
        manager: AdapterManager,
        vocabularies: Vocabularies,
        pauses: Pauses,
    ) -> None:
        self.vocabularies, self.pauses = vocabularies, pauses
        # The routes of vLLM's dev mode call these.
        self.pause_generation, self.sleep = pauses.pause_generation, pauses.sleep
        self.resume_generation, self.wake_up = pauses.resume_generation, pauses.wake_up
        self._engine, self._workers, self._manager = workers.engine, workers, manager
        self._base, self._params = manager.base, ParamsCheck(workers.engine)
        # Then each request has a context, and one that has lost it must fail.
        self.serves_http = False
        meter_sequences(workers.engine)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(
        self,
        prompt: EngineInput,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: Ticket | None = None,
        classifies: bool = False,
        **options: Any,
    ) -> Outputs:
        """Refuses when it is called, not when it is iterated: no stream has started by then."""
        context = current_context.get() if self.serves_http else None
        lease = lora_request.lease if lora_request else self._base_lease(context)
        own = self.vocabularies.of(lease)
        with as_vllm_errors():
            if not classifies:
                lease.check_generates()
            # From Python, each prompt has a window of its own.
            window = context.window if context else self.new_window()
            # A route calls this for all its prompts in one go, so later ones are checked in turn.
            if is_checked := window.is_empty:
                self.check(sampling_params, own, **options)
            prompt, params = self.prepare(prompt, sampling_params, lease)
            window.announce(params.n)
        outputs = self._outputs(prompt, params, request_id, lease, window, is_checked, **options)
        if lora_request is None:
            return _of_base(outputs, lease, prompt["type"])
        deltas = params.output_kind == RequestOutputKind.DELTA
        return _detached(partial(self._run, lease, outputs, prompt["type"], deltas))

    def _base_lease(self, context: Context | None) -> Lease:
        """It holds nothing, so it needs no end."""
        with self._manager.leasing.lease(None, caller=context.caller if context else PYTHON) as own:
            return own

    def check(self, params: SamplingParams, own: Vocabulary, **options: Any) -> None:
        if MAX_TEMPERATURE < params.temperature != own.sampling_defaults.get("temperature"):
            raise RequestError(f"temperature must be in [0, 2], got {params.temperature}; lower it")
        self._params.check(params, options, own.input_processor)

    def prepare(
        self, prompt: EngineInput, params: SamplingParams, lease: Lease
    ) -> tuple[EngineInput, SamplingParams]:
        """The request as the engine gets it, or a refusal."""
        selection, own = lease.selection, self.vocabularies.of(lease)
        if prompt["type"] == "embeds":
            prompt = with_ids_for_embeds(prompt, self._base)
        _check_ids(prompt, size := own.model_config.get_vocab_size())
        if size < self._base.vocabulary + self._manager.limits.extra_tokens:
            params = _with_logprobs_within(params, size)
        if own.rules and not selection.classes:
            length = len(prompt["prompt_token_ids"]) + selection.virtual_tokens
            room = self._base.max_model_len - length
            params = own.rules.applied(params, own.renderer.tokenizer, room)
        params = _safe_params(prompt, params)
        return stamped(prompt, params, selection, lease.tenant, self._base.max_model_len)

    def encode(self, *args: Any, lora_request: Ticket | None = None, **options: Any) -> Any:
        with as_vllm_errors():
            if lora_request:
                raise RequestError("this route applies no adapters; name the base model")
        return self._engine.encode(*args, **options)

    @property
    def batch_size(self) -> int:
        """How many sequences all engines run at once."""
        config = self._engine.vllm_config
        return int(config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size)

    def new_window(self) -> Window:
        """One request may fill the engine's batch, but not its queue."""
        return Window(self.batch_size, self._manager.limits.max_request_sequences)

    async def _outputs(
        self,
        prompt: EngineInput,
        params: SamplingParams,
        request_id: str,
        lease: Lease,
        window: Window,
        is_checked: bool,
        **options: Any,
    ) -> Outputs:
        own, selection = self.vocabularies.of(lease), lease.selection
        length = len(prompt["prompt_token_ids"]) - selection.virtual_tokens

        async def submit(piece: SamplingParams) -> Outputs:
            """vLLM aborts a cancelled request before its generator ends, so before its place does.

            Each piece takes its adapters' places anew, so that a long request lets others in.
            """
            if not is_checked:
                self.check(piece, own, **options)
            with (
                meter.piece() as made,
                window.growing_by(
                    lambda: reply_size(piece, length, made(), self._base.vocabulary),
                    is_kept=not meter.is_search,
                ),
            ):
                async with lease.running():
                    lora = self._workers.lora_request(selection)
                    outputs = self._engine.generate(
                        prompt, piece, request_id, lora_request=lora, **options
                    )
                    async with aclosing(outputs):
                        async for output in outputs:
                            yield output

        params, outcomes = await self._params.with_checked_grammar(params, own), Outcomes(params)
        with metered(length) as meter:
            async with aclosing(fan_out(submit, params, window)) as outputs:
                async for output in outputs:
                    outcomes.check(output)
                    yield output

    async def _run(
        self, lease: Lease, outputs: Outputs, input_type: str, deltas: bool, emit: Emit
    ) -> None:
        virtual_tokens = lease.selection.virtual_tokens
        new_tokens: Counter[int] = Counter()
        prompt_tokens, first_token_s = 0, None
        choose_vocabulary(lease.vocabulary)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if virtual_tokens:
                        output = without_placeholders(output, virtual_tokens)
                    emit(output)
                    prompt_tokens = len(output.prompt_token_ids or ())
                    if not first_token_s and output.metrics:
                        first_token_s = output.metrics.first_token_latency
                    for choice in output.outputs:
                        earlier = new_tokens[choice.index] if deltas else 0
                        new_tokens[choice.index] = earlier + len(choice.token_ids)
        except Exception as error:
            lease.failed = True
            if isinstance(error, OverflowedError):
                raise lease.overflow(has_own_rows=input_type == "embeds") from None
            raise
        finally:
            lease.record(prompt_tokens, new_tokens.total(), first_token_s)


async def _of_base(outputs: Outputs, lease: Lease, input_type: str) -> Outputs:
    with as_vllm_errors():
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    yield output
        except OverflowedError:
            raise lease.overflow(has_own_rows=input_type == "embeds") from None


async def _detached(
    run: Callable[[Emit], Coroutine[Any, Any, None]],
) -> Outputs:
    """What `run` emits. It is a task of its own, so a client that stops reading holds no slot."""
    outputs: asyncio.Queue[RequestOutput | None] = asyncio.Queue()
    task = asyncio.create_task(run(outputs.put_nowait))
    task.add_done_callback(lambda _: outputs.put_nowait(None))
    try:
        while output := await outputs.get():
            yield output
        with as_vllm_errors():
            task.result()
    finally:
        task.cancel()


def _check_ids(prompt: EngineInput, vocabulary: int) -> None:
    """vLLM 0.32 admits any id that the tokenizer has, and the engine dies on one past the table."""
    ids = text_ids(prompt)
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocabulary:
            raise RequestError(
                f"the prompt has token {token}, but the model's vocabulary starts at 0 and ends "
                f"at {vocabulary - 1}; leave that token out"
            )


def _with_logprobs_within(params: SamplingParams, vocabulary: int) -> SamplingParams:
    """The engine's logits have more columns, whose ids this request must not see."""
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(params, name)) is not None and (count == -1 or count > vocabulary):
            setattr(params := copy(params), name, vocabulary)
    return params


def _safe_params(prompt: EngineInput, params: SamplingParams) -> SamplingParams:
    """Keeps out the combinations for which vLLM 0.32 reads memory that it never wrote."""
    scored = params.prompt_logprobs is not None
    if prompt["type"] == "embeds" and scored:
        raise RequestError(
            "prompt_embeds has no token ids to score; send text, or leave out prompt logprobs"
        )
    if scored and not params.skip_reading_prefix_cache:
        params = copy(params)
        params.skip_reading_prefix_cache = True
    return params
