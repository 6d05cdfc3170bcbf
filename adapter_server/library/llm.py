"""`LLM`: the server's engine and manager, called from Python."""

import atexit
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeAlias

from prometheus_client import CollectorRegistry

from adapter_commons.errors import RequestError
from adapter_server.activations.query import Activations, Query
from adapter_server.bridge.frontend.generation.score_from import SCORE_FROM, asking_for
from adapter_server.bridge.frontend.offline import names as vllm
from adapter_server.bridge.frontend.offline import prompts as rendering
from adapter_server.bridge.frontend.offline.batch import Item, run_batch
from adapter_server.bridge.frontend.offline.names import LoRARequest, RequestOutput, SamplingParams
from adapter_server.bridge.frontend.proving.prove import prove
from adapter_server.bridge.frontend.startup.engine import start
from adapter_server.bridge.frontend.startup.flags import parse_settings
from adapter_server.library import reading
from adapter_server.library.background import Background
from adapter_server.library.managing import Managing, ResultT, validated
from adapter_server.library.porting import add_requested
from adapter_server.library.requests import PromptAdapterRequest
from adapter_server.queries.classification import Classification, ClassifyQuery
from adapter_server.queries.embedding import Embedding, EmbedQuery
from adapter_server.queries.scoring import Score, ScoreQuery
from adapter_server.startup.progress import step
from adapter_server.startup.spawning import main_module_hidden
from adapter_server.terminal import error_console

__all__ = ["LLM", "LoRARequest", "SamplingParams"]
Names = str | Sequence[str | None] | None
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
LoraRequests: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None
PromptRequests = PromptAdapterRequest | Sequence[PromptAdapterRequest | None] | None
_ADAPTER_ARGUMENTS = ("adapter", "lora_request", "prompt_adapter_request", "soft_prompt")


class LLM(Managing):
    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        """`settings` are the flags of `serve`. Without `store`, adapters end with the engine."""
        self._background = Background()
        self._close = weakref.finalize(self, self._background.close)
        stack = self._background.stack
        try:
            defaults = {
                "store": stack.enter_context(TemporaryDirectory()),
                "disable_log_stats": True,
            }
            args = parse_settings(str(model), defaults | settings)
            vllm.set_ulimit()
            progress = partial(step, console=error_console)
            with main_module_hidden():
                self._running = self._background.call(
                    start(args, stack, CollectorRegistry(), progress, prove, is_server=False)
                )
        except BaseException:
            self.close()
            raise
        # To run before the finalizers of vLLM, which would pull the engine from under its client.
        atexit.register(self._close)
        self._manager = self._running.manager

    def _call(self, work: Coroutine[Any, Any, ResultT]) -> ResultT:
        return self._background.call(work)

    def close(self) -> None:
        """Stops the engine and frees its memory. That also happens when Python exits."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        adapter: Names = None,
        soft_prompt: Any = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoraRequests = None,
        prompt_adapter_request: PromptRequests = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        score_from: int | Sequence[int | None] | None = None,
    ) -> list[RequestOutput]:
        """As vLLM's. Give the adapter arguments and `score_from` once, or for each prompt."""
        render = partial(rendering.completion, self._running, tokenization_kwargs or {})
        adapters = (adapter, lora_request, prompt_adapter_request, soft_prompt)
        listed = vllm.prompt_to_seq(prompts)
        return self._call(
            self._run(listed, render, sampling_params, adapters, use_tqdm, score_from)
        )

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoraRequests = None,
        chat_template: str | None = None,
        *,
        adapter: Names = None,
        soft_prompt: Any = None,
        prompt_adapter_request: PromptRequests = None,
        chat_template_content_format: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As vLLM's, for one conversation or a list. An adapter's own template applies."""
        style = self._running.chat_style.with_variables(
            {
                **(chat_template_kwargs or {}),
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "tools": tools,
            }
        )
        content_format = chat_template_content_format or style.content_format
        style = replace(style, chosen_template=chat_template, content_format=content_format)
        render = partial(rendering.chat, self._running, style)
        adapters = (adapter, lora_request, prompt_adapter_request, soft_prompt)
        chats = vllm.conversation_to_seq(messages)
        return self._call(self._run(chats, render, sampling_params, adapters, use_tqdm))

    def classify(
        self, prompts: Any, *, adapter: str | Sequence[str], **fields: Any
    ) -> list[Classification]:
        """A text, its token ids or a chat, or a list of one of those or of pairs of texts.

        Give one adapter, or one for each. `fields` are those of `POST /classify`.
        """
        query = validated(ClassifyQuery, **_as_field(prompts), **fields)
        return self._read(reading.classify, query, adapter)

    def embed(self, prompts: Any, *, adapter: Names = None, **fields: Any) -> list[Embedding]:
        """As `classify`, with the fields of `POST /v1/embeddings`, such as `prompt_name`."""
        query = validated(EmbedQuery, **_as_field(prompts), **fields)
        return self._read(reading.embed, query, adapter)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        adapter: Names = None,
        **fields: Any,
    ) -> list[Score]:
        """One query for all documents, or one for each. `fields` are those of `POST /score`."""
        query = validated(ScoreQuery, queries=queries, documents=documents, **fields)
        return self._read(reading.score, query, adapter)

    def _read(
        self, read: reading.Read[reading.AnswerT], query: Any, adapter: Names
    ) -> list[reading.AnswerT]:
        self._check_awake()
        names = _one_each("adapter", adapter, len(query.inputs))
        return self._call(reading.read_each(self._running, read, query, names))

    def activations(
        self,
        prompt: str | Sequence[int],
        layers: Sequence[int],
        outputs: Sequence[str] = ("hidden_states",),
        *,
        adapter: str | None = None,
        soft_prompt: Any = None,
    ) -> Activations:
        """`result.layers[layer][output]` is a tensor. No later layer runs."""
        query = validated(Query, prompt=prompt, layers=layers, outputs=outputs)
        inline = None if soft_prompt is None else self._manager.leasing.inline_prompt(soft_prompt)

        async def compute() -> Activations:
            async with self._running.client.lease(adapter, inline) as lease:
                return await self._running.activations.compute(lease, query)

        return self._call(compute())

    def sleep(self, level: int = 1) -> None:
        """Frees the GPU's memory until `wake_up`. It needs `enable_sleep_mode=True`."""
        self._running.client.pauses.check_sleep(level)
        self._call(self._running.client.pauses.sleep(level))

    def wake_up(self, tags: list[str] | None = None) -> None:
        self._call(self._running.client.pauses.wake_up(tags))

    def _check_awake(self) -> None:
        """A call to a sleeping engine would wait for ever."""
        if self._running.client.pauses.state != "running":
            raise RequestError("this LLM is asleep; call wake_up first")

    def get_tokenizer(self, adapter: str | None = None) -> Any:
        return self._call(self._vocabulary(adapter)).renderer.get_tokenizer()

    def get_default_sampling_params(self, adapter: str | None = None) -> SamplingParams:
        return SamplingParams.from_optional(
            **self._call(self._vocabulary(adapter)).sampling_defaults
        )

    async def _vocabulary(self, adapter: str | None) -> Any:
        async with self._running.client.lease(adapter, counts=False) as lease:
            return self._running.client.vocabularies.of(lease)

    async def _run(
        self,
        prompts: Sequence[Any],
        render: rendering.Render,
        params: Params,
        adapters: tuple[Any, Any, Any, Any],
        use_tqdm: bool | Callable[..., Any],
        score_from: Any = None,
    ) -> list[RequestOutput]:
        self._check_awake()
        columns = [_one_each("sampling_params", params or None, len(prompts))]
        columns.append(_one_each(SCORE_FROM, score_from, len(prompts)))
        for argument, given in zip(_ADAPTER_ARGUMENTS, adapters, strict=True):
            columns.append(_one_each(argument, given, len(prompts)))
        manager, items = self._manager, []
        # By identity, so that what all prompts share is read once.
        names: dict[int, str] = {}
        inlines: dict[int, Any] = {id(None): None}
        for prompt, params, first, name, lora, virtual, rows in zip(prompts, *columns, strict=True):
            requests = [
                request for request in (lora, virtual) if request and request.adapter_id > 0
            ]
            for request in requests:
                if id(request) not in names:
                    names[id(request)] = await add_requested(manager.transients, request)
            if id(rows) not in inlines:
                inlines[id(rows)] = manager.leasing.inline_prompt(rows)
            parts = [] if manager.leasing.is_base(name) else [name]
            model = "+".join([*parts, *(names[id(request)] for request in requests)])
            async with self._running.client.lease(model, inlines[id(rows)], counts=False) as lease:
                own = self._running.client.vocabularies.of(lease)
                rendered = await render(prompt, lease)
            params = params or SamplingParams.from_optional(**own.sampling_defaults)
            params = asking_for(params, first)
            items.append(Item(rendered, params, str(lease), inlines[id(rows)], lora))
        return await run_batch(self._running, items, use_tqdm)


def _as_field(prompts: Any) -> dict[str, Any]:
    first = prompts
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return {"messages" if isinstance(first, Mapping) else "input": prompts}


def _one_each(argument: str, given: Any, count: int) -> Sequence[Any]:
    is_rows = argument == "soft_prompt" and _depth(given) in (1, 2)
    if is_rows and _depth(given) == 2 and len(given) == count > 1:
        raise RequestError(
            f"soft_prompt may be {count} rows for all prompts, or one row for each; give one "
            "tensor, or a list of tensors"
        )
    if is_rows or not isinstance(given, list | tuple | range):
        return [given] * count
    if len(given) != count:
        raise RequestError(
            f"{argument} has {len(given)} entries for {count} prompts; give one, or one for each"
        )
    return given


def _depth(given: Any) -> int | None:
    """How many lists lie around the first number, if it lies in lists only."""
    if isinstance(given, list | tuple) and given:
        inner = _depth(given[0])
        return None if inner is None else inner + 1
    return 0 if isinstance(given, int | float) else None
