"""Runs a list of rendered prompts through the engine, each with its own adapters."""

import uuid
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from adapter_commons.errors import UnavailableError
from adapter_commons.identity.adapter import InlinePrompt
from adapter_server.bridge.frontend.generation.pool import work_through
from adapter_server.bridge.frontend.generation.request import EngineInput
from adapter_server.bridge.frontend.generation.ticket import Ticket
from adapter_server.bridge.frontend.startup.engine import Running

# Each running request keeps up to three folders of the store open.
_MAX_RUNNING = 1024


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
        async with running.client.lease(item.model, item.inline, counts=False) as lease:
            lease.check_generates()
            running.client.check(item.params, running.client.vocabularies.of(lease))
            running.client.prepare(item.prompt, item.params, lease)
    make_bar = use_tqdm if callable(use_tqdm) else tqdm

    async def generate(item: Item) -> RequestOutput:
        output = await _generate(running, item)
        bar.update()
        return output

    # Few enough that none is turned away for the length of a queue.
    count = min(running.limits.max_waiting, _MAX_RUNNING)
    with make_bar(total=len(items), desc="Processed prompts", disable=not use_tqdm) as bar:
        return await work_through(items, generate, count)


async def _generate(running: Running, item: Item) -> RequestOutput:
    params = copy(item.params)
    params.output_kind = RequestOutputKind.FINAL_ONLY
    async with running.client.lease(item.model, item.inline) as lease:
        ticket = Ticket(item.model or "", lease) if lease.selection.adapters else None
        outputs = running.client.generate(
            item.prompt, params, uuid.uuid4().hex, lora_request=ticket
        )
        last = [output async for output in outputs][-1]
    last.is_activated = all(lease.activated) if lease.activated else None
    if any(choice.finish_reason == "error" for choice in last.outputs):
        raise UnavailableError("the engine could not run a prompt; see its log for the cause")
    last.lora_request, last.prompt = item.lora_request, item.prompt.get("prompt")
    return last
