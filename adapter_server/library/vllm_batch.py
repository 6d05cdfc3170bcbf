"""Runs a list of rendered prompts through the engine, each with its own adapters."""

import asyncio
import hashlib
import uuid
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from adapter_commons.adapter import InlinePrompt, Kind
from adapter_commons.errors import RequestError, UnavailableError, naming_adapter, quote
from adapter_commons.sources import parse_source
from adapter_server.engine.ticket import Ticket
from adapter_server.library.requests import PromptAdapterRequest
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.startup.vllm_engine import Running
from prompt_adapter.vllm_request import EngineInput

# Each running request keeps up to three folders of the store open.
_MAX_RUNNING = 1024
# A store may outlive the program, and the files at a path may change in between.
_RUN = uuid.uuid4().hex


@dataclass(frozen=True)
class Item:
    prompt: EngineInput
    params: SamplingParams
    model: str | None
    inline: InlinePrompt | None
    # The caller's own, to be handed back on the output.
    lora_request: Any


async def run_batch(
    running: Running, items: Sequence[Item], use_tqdm: bool | Callable[..., Any]
) -> list[RequestOutput]:
    """The outputs in the order of `items`. One refusal ends them all."""
    for item in items:
        with running.manager.lease(item.model, item.inline, counted=False) as lease:
            running.client.prepare(item.prompt, item.params, lease.selection)
    outputs: list[Any] = [None] * len(items)
    waiting = iter(enumerate(items))
    make_bar = use_tqdm if callable(use_tqdm) else tqdm

    async def work() -> None:
        for index, item in waiting:
            outputs[index] = await _generate(running, item)
            bar.update()

    # Few enough that none is turned away for the length of a queue.
    count = min(len(items), running.manager.limits.max_waiting, _MAX_RUNNING)
    with make_bar(total=len(items), desc="Processed prompts", disable=not use_tqdm) as bar:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(count):
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return outputs


async def _generate(running: Running, item: Item) -> RequestOutput:
    params = copy(item.params)
    params.output_kind = RequestOutputKind.FINAL_ONLY
    with running.manager.lease(item.model, item.inline) as lease:
        ticket = Ticket(item.model or "", lease) if lease.selection.adapters else None
        outputs = running.client.generate(
            item.prompt, params, uuid.uuid4().hex, lora_request=ticket
        )
        last = [output async for output in outputs][-1]
    if any(choice.finish_reason == "error" for choice in last.outputs):
        raise UnavailableError("the engine could not run a prompt; see its log for the cause")
    last.lora_request, last.prompt = item.lora_request, item.prompt.get("prompt")
    return last


async def add_requested(manager: AdapterManager, request: Any) -> str:
    """The name of a `LoRARequest`'s or a `PromptAdapterRequest`'s adapter, added on first use.

    As in vLLM, new files at the same path need a new id.
    """
    is_prompt = isinstance(request, PromptAdapterRequest)
    path = str(request.local_path if is_prompt else request.lora_path)
    identity = f"{_RUN} {request.adapter_id} {path}".encode(errors="replace")
    name = f"request-{hashlib.sha256(identity).hexdigest()[:16]}"
    with naming_adapter(request.name):
        if name not in manager.registry.entries or getattr(request, "load_inplace", False):
            await manager.add(name, parse_source(path))
    adapter = manager.registry.entry(name).current.adapter
    if is_prompt != (adapter.kind in (Kind.SOFT_PROMPT, Kind.PREFIX)):
        raise RequestError(
            f"{quote(request.name)} is a {adapter.kind.label}; give it as "
            f"{'lora_request' if is_prompt else 'prompt_adapter_request'}"
        )
    if is_prompt and request.prompt_adapter_num_virtual_tokens != adapter.virtual_tokens:
        raise RequestError(
            f"{quote(request.name)} has {adapter.virtual_tokens} virtual tokens, not "
            f"{request.prompt_adapter_num_virtual_tokens}; correct its PromptAdapterRequest"
        )
    return name
