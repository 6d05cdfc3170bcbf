"""The one place that every generating route passes on its way to the engine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from adapter_commons.adapter import Selection
from adapter_commons.errors import RequestError
from adapter_server.engine.ticket import Ticket
from adapter_server.engine.vllm_errors import as_vllm_errors
from adapter_server.engine.vllm_rpc import Workers
from prompt_adapter.spans import VirtualPrefix
from prompt_adapter.vllm_request import EngineInput, with_placeholders, without_placeholders


class AdapterEngineClient:
    """vLLM's `EngineClient`, with a `generate` that takes a `Ticket` for `lora_request`."""

    def __init__(self, engine: Any, workers: Workers) -> None:
        self._engine = engine
        self._workers = workers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(
        self,
        prompt: EngineInput,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: Ticket | None = None,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Refuses when it is called, not when it is iterated: no stream has started by then."""
        selection = lora_request.selection if lora_request else Selection()
        soft = selection.soft_prompt
        prefix = VirtualPrefix(soft.digest, soft.virtual_tokens) if soft else None
        with as_vllm_errors():
            params = _safe_params(prompt, sampling_params)
            max_model_len = self._engine.model_config.max_model_len
            prompt, params = with_placeholders(prompt, params, prefix, max_model_len)
        return self._generate(selection, prompt, params, request_id, **options)

    def encode(self, *args: Any, lora_request: Ticket | None = None, **options: Any) -> Any:
        with as_vllm_errors():
            if lora_request:
                raise RequestError("this route applies no adapters; name the base model")
        return self._engine.encode(*args, **options)

    async def _generate(
        self, selection: Selection, *request: Any, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        lora = self._workers.lora_request(selection.lora) if selection.lora else None
        virtual_tokens = selection.virtual_tokens
        # Closing vLLM's generator is what aborts its request.
        async with aclosing(self._engine.generate(*request, lora_request=lora, **options)) as run:
            async for output in run:
                yield without_placeholders(output, virtual_tokens) if virtual_tokens else output


def _safe_params(prompt: EngineInput, params: SamplingParams) -> SamplingParams:
    """Keeps out the combinations for which vLLM 0.32 reads memory that it never wrote."""
    scored = params.prompt_logprobs is not None
    penalised = (
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )
    if prompt["type"] == "embeds" and (scored or penalised):
        raise RequestError(
            "prompt_embeds has no token ids to score or penalise; send text, or leave out prompt "
            "logprobs and penalties"
        )
    if scored and not params.skip_reading_prefix_cache:
        params = copy(params)
        params.skip_reading_prefix_cache = True
    return params
