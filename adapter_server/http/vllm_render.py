"""What must happen for an adapter before any stream starts, while vLLM renders the request.

Chats get the adapter's own template, which runs in a sandbox. Length checks and truncation get a
context that is shorter by the virtual tokens. And the request waits for its adapters, so that a
refusal is still a status.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer

from adapter_commons.adapter import Selection
from adapter_commons.chat_template import choose
from adapter_commons.errors import RequestError, quote
from adapter_server.generation.ticket import Ticket
from adapter_server.generation.vllm_errors import as_vllm_errors
from adapter_server.generation.vllm_templates import SandboxedTemplates
from adapter_server.http.vllm_models import Tickets
from adapter_server.lifecycle.manager import AdapterManager
from prompt_adapter.inline import PROMPT_EMBEDS, check_pickled_rows
from prompt_adapter.vllm_request import room_to_generate


def prepare_while_rendering(state: Any, tickets: Tickets, manager: AdapterManager) -> None:
    """Change the `OnlineRenderer` that `init_app_state` left in `state`."""
    renderer = state.online_renderer
    plain, counting = copy(renderer), copy(renderer)
    sandboxed = SandboxedTemplates()

    def ticket_for(request: Any) -> Ticket | None:
        return tickets.get(getattr(request, "model", None) or "")

    async def check_embeds(inputs: Any) -> None:
        with as_vllm_errors():
            for payload in _pickled_rows(inputs) if plain.model_config.enable_prompt_embeds else ():
                await asyncio.to_thread(check_pickled_rows, payload, manager.base)

    async def render_chat(renderer: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        await check_embeds(args[0])
        ticket = ticket_for(request)
        selection = ticket.lease.selection if ticket else Selection()
        is_hf, own = isinstance(renderer.renderer, HfRenderer), None
        if selection.has_chat_template:
            with as_vllm_errors():
                if not is_hf:
                    raise RequestError(
                        "this server's tokenizer cannot use the adapter's chat template; restart "
                        "with --tokenizer-mode hf"
                    )
                templates = await manager.templates.of(selection)
            own = choose(templates, has_tools=kwargs.get("tool_dicts") is not None)
            kwargs["default_template"] = own
        if is_hf:
            model, renderer = ticket.lora_name if ticket else None, copy(renderer)
            renderer.renderer = sandboxed.renderer(
                renderer.renderer, model, own, plain.chat_template, as_vllm_errors
            )
        return await type(renderer).preprocess_chat(renderer, request, *args, **kwargs)

    async def preprocess(render: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if render is not render_chat:
            await check_embeds(args[0])
        ticket = ticket_for(request)
        if ticket is None:
            return await render(plain, request, *args, **kwargs)
        virtual_tokens = ticket.lease.selection.virtual_tokens
        with _shortened(plain, virtual_tokens, ticket.lora_name) as shorter:
            rendered = await render(shorter, request, *args, **kwargs)
        with as_vllm_errors():
            if virtual_tokens:
                for prompt in rendered[1] if render is render_chat else rendered:
                    room_to_generate(prompt, virtual_tokens, plain.model_config.max_model_len)
            await ticket.lease.reserve()
        return rendered

    renderer.preprocess_chat = partial(preprocess, render_chat)
    renderer.preprocess_cmpl = partial(preprocess, type(renderer).preprocess_cmpl)
    # Counting the tokens of a text needs neither a context limit nor the adapter's weights.
    counting.preprocess_chat = partial(render_chat, counting)
    state.serving_tokenization.online_renderer = counting
    for handler in (state.openai_serving_chat, state.openai_serving_completion):
        handler.beam_search = partial(_beam_search, handler.beam_search, plain.model_config)


def _pickled_rows(inputs: Any) -> Iterator[Any]:
    """Each `prompt_embeds` among a completion's prompts or a chat's messages."""
    for given in inputs:
        if isinstance(given, bytes):
            yield given
        elif isinstance(given, dict) and isinstance(given.get("content"), list):
            for part in (part for part in given["content"] if isinstance(part, dict)):
                if part.get("type") == PROMPT_EMBEDS or PROMPT_EMBEDS in part:
                    yield part.get("data")


def _beam_search(search: Any, config: Any, *, prompt: Any, params: Any, **options: Any) -> Any:
    """vLLM runs a step for each of `max_tokens`, which it has fitted to the full context."""
    if prompt["type"] == "embeds":
        raise VLLMValidationError(f"use_beam_search cannot take {PROMPT_EMBEDS}; send text or ids")
    if config.logprobs_mode.startswith("raw"):
        # This changes no beam. vLLM would add a token to the logprobs, drawn without the seed.
        params.temperature = 0
    ticket = options.get("lora_request")
    if virtual_tokens := ticket.lease.selection.virtual_tokens if ticket else 0:
        room = room_to_generate(prompt, virtual_tokens, config.max_model_len)
        params.max_tokens = min(params.max_tokens, room)
    return search(prompt=prompt, params=params, **options)


@contextmanager
def _shortened(renderer: Any, virtual_tokens: int, model: str) -> Iterator[Any]:
    """A renderer for the adapter's context, whose length errors say where the rest went."""
    if not virtual_tokens:
        yield renderer
        return
    full_length = renderer.model_config.max_model_len
    shorter = copy(renderer)
    shorter.model_config = copy(renderer.model_config)
    shorter.model_config.max_model_len = full_length - virtual_tokens
    try:
        yield shorter
    except VLLMValidationError as error:
        if str(full_length - virtual_tokens) not in error.args[0]:
            raise
        raise VLLMValidationError(
            f"{error.args[0]} {quote(model)} takes {virtual_tokens} of the base model's "
            f"{full_length} positions as virtual tokens.",
            parameter=error.parameter,
        ) from error
