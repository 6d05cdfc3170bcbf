"""The one place that every generating route passes on its way to the engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from copy import copy
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from adapter_commons.errors import BusyError, OverflowedError, RequestError
from adapter_commons.identity.adapter import InlinePrompt, Selection
from adapter_commons.identity.callers import PYTHON
from adapter_server.bridge.frontend.generation.activation import selection_for
from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.bridge.frontend.generation.fan_out import Outputs, fan_out
from adapter_server.bridge.frontend.generation.meter import meter_for, meter_sequences
from adapter_server.bridge.frontend.generation.outcomes import check_output
from adapter_server.bridge.frontend.generation.outside_caches import OutsideCaches
from adapter_server.bridge.frontend.generation.params import ParamsCheck, check_ends
from adapter_server.bridge.frontend.generation.reply_size import reply_size
from adapter_server.bridge.frontend.generation.request import (
    EngineInput,
    stamped,
    text_ids,
    with_ids_for_embeds,
    without_placeholders,
)
from adapter_server.bridge.frontend.generation.score_from import again_after_overflow, with_nulls
from adapter_server.bridge.frontend.generation.ticket import Ticket
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies, Vocabulary, using
from adapter_server.bridge.frontend.grammars.trial import with_checked_grammar
from adapter_server.bridge.frontend.pauses import Pauses
from adapter_server.bridge.frontend.rpc import EngineWorkers
from adapter_server.bridge.messages import SHOWS_DRAFTS_KEY
from adapter_server.bridge.scored_rows import first_scored_row
from adapter_server.bridge.temperatures import MAX_TEMPERATURE
from adapter_server.bridge.vectors import pooling_from
from adapter_server.http.context import Context, current_context
from adapter_server.serving.lease import Lease
from adapter_server.serving.leasing import Leasing
from adapter_server.serving.records import Fault
from adapter_server.tenants.sequences import SequenceBudget


class AdapterEngineClient:
    """vLLM's `EngineClient`, with a `generate` that takes a `Ticket` for `lora_request`."""

    def __init__(
        self,
        workers: EngineWorkers,
        leasing: Leasing,
        vocabularies: Vocabularies,
        pauses: Pauses,
        outside: OutsideCaches,
    ) -> None:
        self.vocabularies, self.pauses, self._outside = vocabularies, pauses, outside
        # The routes of vLLM's dev mode call these.
        self.pause_generation, self.sleep = pauses.pause_generation, pauses.sleep
        self.resume_generation, self.wake_up = pauses.resume_generation, pauses.wake_up
        self._engine, self._workers, self._leasing = workers.engine, workers, leasing
        self._base, self._params = leasing.base, ParamsCheck(workers.engine)
        # Over HTTP each request has a context, and one that has lost it must fail.
        self.serves_http = False
        self._hides_drafts = not self.vllm_config.additional_config.get(SHOWS_DRAFTS_KEY, True)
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
        reads: bool = False,
        pools_from: int | None = None,
        **options: Any,
    ) -> Outputs:
        """Refuses when it is called, not when it is iterated: no stream has started by then.

        If the request only `reads`, its token just carries the answer. `pools_from` asks for the
        mean of the hidden states from that token of `prompt` on, and may count from the end.
        """
        context = current_context.get() if self.serves_http else None
        lease = lora_request.lease if lora_request else self._base_lease(context)
        own = self.vocabularies.of(lease)
        with as_vllm_errors():
            if not reads:
                self._check_generates(lease)
            # From Python, each prompt has a budget of its own.
            budget = context.budget if context else self.new_budget()
            # A route calls this for all its prompts in one go, so later ones are checked in turn.
            if is_checked := budget.is_empty:
                self.check(sampling_params, own, **options)
            prompt, params, selection = self.prepare(prompt, sampling_params, lease, reads=reads)
            if pools_from is not None:
                positions = range(lease.selection.virtual_tokens, len(prompt["prompt_token_ids"]))
                params = pooling_from(params, positions[pools_from], positions.stop)
            budget.announce(params.n)
        if context and context.trace and (parent := context.trace.headers):
            options["trace_headers"] = parent
        outputs = self._outputs(
            prompt, params, request_id, lease, selection, budget, is_checked, reads, **options
        )
        return _detached(outputs, lease.vocabulary) if lora_request else outputs

    @asynccontextmanager
    async def lease(
        self, model: str | None, inline: InlinePrompt | None = None, *, counts: bool = True
    ) -> AsyncIterator[Lease]:
        """For a call from Python, which gets from this what the middleware gives a request."""
        await self._leasing.catch_up(model)
        with self._leasing.lease(model, inline) as lease, ExitStack() as stack:
            if counts:
                stack.enter_context(self._leasing.counting(lease))
            await self.vocabularies.attach(lease)
            yield lease

    def _base_lease(self, context: Context | None) -> Lease:
        """A lease on the base model holds no files, so it may outlive its block."""
        caller, account = (context.caller, context.account) if context else (PYTHON, None)
        with self._leasing.lease(None, caller=caller, account=account) as lease:
            self._leasing.note_arrival(lease)
            return lease

    def _check_generates(self, lease: Lease) -> None:
        lease.check_generates()
        if self._base.checkpoint.lacks_head:
            raise RequestError(
                "the base model is an embedder that was saved without an output head, so nothing "
                "generates text here; use POST /v1/embeddings, or serve a language model"
            )

    def check(self, params: SamplingParams, own: Vocabulary, **options: Any) -> None:
        if MAX_TEMPERATURE < params.temperature != own.sampling_defaults.get("temperature"):
            raise RequestError(f"temperature must be in [0, 2], got {params.temperature}; lower it")
        self._params.check(params, options, own.input_processor)

    def prepare(
        self, prompt: EngineInput, params: SamplingParams, lease: Lease, *, reads: bool = False
    ) -> tuple[EngineInput, SamplingParams, Selection]:
        """The request as the engine gets it, with the adapters that act on it, or a refusal."""
        own = self.vocabularies.of(lease)
        if prompt["type"] == "embeds":
            prompt = with_ids_for_embeds(prompt, self._base)
        _check_ids(prompt, size := own.model_config.get_vocab_size())
        selection = selection_for(prompt, lease)
        if size < self._base.vocabulary + self._leasing.limits.extra_tokens:
            params = _with_logprobs_within(params, size)
        if own.rules and not reads:
            length = len(prompt["prompt_token_ids"]) + selection.virtual_tokens
            room = self._base.max_model_len - length
            params = own.rules.applied(params, own.renderer.tokenizer, room)
        params = _safe_params(prompt, params)
        prompt = self._outside.fitted(prompt, params)
        sent = stamped(prompt, params, selection, lease.caller, self._base, self.vllm_config)
        return *sent, selection

    def encode(self, *args: Any, lora_request: Ticket | None = None, **options: Any) -> Any:
        with as_vllm_errors():
            if lora_request:
                raise RequestError("this route applies no adapters; name the base model")
        return self._engine.encode(*args, **options)

    async def notify_kv_transfer_request_rejected(self, *_: Any, **__: Any) -> None:
        """vLLM would hand the engine a refused request's transfer parameters, unchecked.

        That frees blocks on a prefill server, and the connectors that hold such blocks are refused.
        """

    @property
    def batch_size(self) -> int:
        """How many sequences all engines run at once."""
        config = self._engine.vllm_config
        return int(config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size)

    def new_budget(self) -> SequenceBudget:
        """One request may fill the engine's batch, but not its queue."""
        return SequenceBudget(self.batch_size, self._leasing.limits.max_request_sequences)

    async def _outputs(
        self,
        prompt: EngineInput,
        params: SamplingParams,
        request_id: str,
        lease: Lease,
        selection: Selection,
        budget: SequenceBudget,
        is_checked: bool,
        reads: bool,
        **options: Any,
    ) -> Outputs:
        own, positions = self.vocabularies.of(lease), len(prompt["prompt_token_ids"])
        length, first_row = positions - selection.virtual_tokens, first_scored_row(params)
        scored, vocabulary = min(positions - 1 - first_row, length), self._base.vocabulary

        async def submit(piece: SamplingParams) -> Outputs:
            """vLLM aborts a cancelled request before its generator ends, so before its place does.

            Each piece takes its adapters' places anew, so that a long request lets others in.
            """
            if not is_checked:
                self.check(piece, own, **options)
            with (
                meter.piece(time.monotonic() - started) as metered,
                budget.growing_by(
                    lambda: reply_size(piece, (length, scored), metered.tokens(), vocabulary),
                    is_kept=not meter.is_search,
                ),
            ):
                async with lease.running() as metered.waited_s:
                    lora = self._workers.lora_request(selection)
                    outputs = self._engine.generate(
                        prompt, piece, request_id, lora_request=lora, **options
                    )
                    async with aclosing(outputs):
                        async for output in outputs:
                            yield output

        async def checked(params: SamplingParams) -> Outputs:
            allowed = frozenset(params.allowed_token_ids or ())
            async with aclosing(fan_out(submit, params, budget)) as outputs:
                async for output in outputs:
                    check_output(output, allowed)
                    yield output

        account, meter = lease.account, meter_for(lease.account, length)
        if reads:
            meter.reply_tokens = 0
        with self._leasing.accounts.kept_open(account), _noting_failures(lease, prompt):
            # The last checks, of `params` with the adapter's own settings in them.
            check_ends(params, own.input_processor)
            params = await with_checked_grammar(params, own)
            started = time.monotonic()
            async with aclosing(again_after_overflow(checked, params)) as outputs:
                async for output in outputs:
                    if first_row:
                        ids = prompt["prompt_token_ids"]
                        output = with_nulls(output, ids, scored, own.renderer.tokenizer)
                    for choice in output.outputs if self._hides_drafts else ():
                        choice.spec_decode_metrics = None
                    if not meter.is_search:
                        meter.note_ends(output, has_text=not reads)
                    if selection.virtual_tokens:
                        output = without_placeholders(output, selection.virtual_tokens)
                    yield output


@contextmanager
def _noting_failures(lease: Lease, prompt: EngineInput) -> Iterator[None]:
    with as_vllm_errors():
        try:
            yield
        except Exception as error:
            if isinstance(error, OverflowedError):
                raise lease.overflow(has_own_rows=prompt["type"] == "embeds") from None
            # As in vLLM's routes, which answer these with 400.
            is_mistake = isinstance(error, RequestError | BusyError | VLLMClientError | ValueError)
            lease.account.fail(Fault.MISTAKE if is_mistake else Fault.FAILURE)
            raise


async def _detached(outputs: Outputs, vocabulary: Vocabulary | None) -> Outputs:
    """A task of its own reads the outputs, so that a client that stops reading holds no slot."""
    unread: asyncio.Queue[RequestOutput | None] = asyncio.Queue()

    async def read() -> None:
        with using(vocabulary):
            async with aclosing(outputs):
                async for output in outputs:
                    unread.put_nowait(output)

    task = asyncio.create_task(read())
    task.add_done_callback(lambda _: unread.put_nowait(None))
    try:
        while output := await unread.get():
            yield output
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
