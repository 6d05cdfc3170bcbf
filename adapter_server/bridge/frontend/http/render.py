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

from adapter_commons.errors import RequestError, quote
from adapter_commons.identity.adapter import Selection
from adapter_commons.identity.base_model import BaseModel
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.generation.activation import selection_for
from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.bridge.frontend.generation.meter import metered_search
from adapter_server.bridge.frontend.generation.request import room_to_generate
from adapter_server.bridge.frontend.generation.templates import SandboxedTemplates
from adapter_server.bridge.frontend.grammars.early_parsing import with_parsed_grammars
from adapter_server.bridge.frontend.grammars.trial import check_grammar
from adapter_server.bridge.frontend.http.media import bound_media, turn_to_decode
from adapter_server.bridge.frontend.http.scoring import score_in_turn
from adapter_server.bridge.frontend.http.tenants import with_own_media_ids
from adapter_server.bridge.frontend.text.bounds import truncating
from adapter_server.http.context import current_context
from adapter_server.serving.lease import Lease
from prompt_adapter.soft.inline import PROMPT_EMBEDS, check_pickled_rows


def prepare_while_rendering(state: Any, base: BaseModel, templates: SandboxedTemplates) -> None:
    """Change the `OnlineRenderer` that `init_app_state` left in `state`."""
    renderer = state.online_renderer
    plain, counting, of_base = copy(renderer), copy(renderer), renderer.renderer
    by_argument = patches.DEFAULT_TEMPLATE.applies
    trusted = (plain if by_argument else plain.chat_template_config).chat_template
    bound_media()
    score_in_turn(state.serving_generative_scoring, state.engine_client.vocabularies)

    async def check_embeds(inputs: Any) -> None:
        for payload in _pickled_rows(inputs) if plain.model_config.enable_prompt_embeds else ():
            await asyncio.to_thread(check_pickled_rows, payload, base)

    async def render_text(online: Any, request: Any, prompts: Any, **options: Any) -> Any:
        if allowance := current_context.get().allowance:
            allowance.charge_for_rendering(len(prompts))
        await check_embeds(prompts)
        return await type(online).preprocess_cmpl(online, request, prompts, **options)

    async def render_chat(online: Any, request: Any, messages: Any, **options: Any) -> Any:
        (model, lease), online = _named_by(request), copy(online)
        messages = with_own_media_ids(messages)
        selection = lease.selection if lease else Selection()
        if not lease:
            online.renderer = of_base
        with as_vllm_errors():
            await check_embeds(messages)
            has_tools = options.get("tool_dicts") is not None
            own = await templates.own(online.renderer, selection, has_tools=has_tools)
        inner = online.renderer = templates.renderer(online.renderer, model, own, trusted)
        if own and by_argument:
            options["default_template"] = own
        elif own:
            inner.chat_template_config = copy(inner.chat_template_config)
            inner.chat_template_config.chat_template = own
        render = partial(type(online).preprocess_chat, online, request, messages, **options)
        with await turn_to_decode(messages), as_vllm_errors(), _refusing_lost_media():
            return await with_parsed_grammars(render)

    async def preprocess(render: Any, request: Any, *args: Any, **options: Any) -> Any:
        model, lease = _named_by(request)
        virtual_tokens = lease.selection.virtual_tokens if lease else 0
        with as_vllm_errors(), truncating(bool(getattr(request, "truncate_prompt_tokens", None))):
            if lease:
                lease.check_generates()
            with _shortened(plain, virtual_tokens, model or base.served_names[0]) as shorter:
                rendered = await render(shorter, request, *args, **options)
            for prompt in rendered[1] if render is render_chat else rendered:
                if virtual_tokens:
                    room_to_generate(prompt, virtual_tokens, plain.model_config.max_model_len)
                if lease:
                    # A stream of the Responses API sends its headers before it generates.
                    selection_for(prompt, lease)
            if grammar := getattr(request, "extract_structured_outputs", lambda: None)():
                known = state.engine_client.vocabularies
                await check_grammar(grammar, known.of(lease) if lease else known.base)
            if lease and lease.selection.adapters:
                await lease.reserve()
        return rendered

    patches.RENDER_CHAT.set(renderer, partial(preprocess, render_chat))
    patches.RENDER_TEXT.set(renderer, partial(preprocess, render_text))
    patches.RENDER_CHAT.set(counting, partial(render_chat, counting))
    patches.COUNTING_RENDERER.set(state.serving_tokenization, counting)
    for handler in (state.openai_serving_chat, state.openai_serving_completion):
        patches.BEAM_SEARCH.around(handler)(partial(_beam_search, plain.model_config))


@contextmanager
def _refusing_lost_media() -> Iterator[None]:
    """vLLM 0.32 asserts that the rendered chat has a placeholder for each image and sound."""
    try:
        yield
    except AssertionError as error:
        if "Failed to apply prompt replacement" not in str(error):
            raise
        raise RequestError(
            "the rendered chat has no place for one of its images or sounds, since the chat "
            "template or a truncation has left it out; send text alone, or change those"
        ) from error


def _named_by(request: Any) -> tuple[str, Lease | None]:
    """vLLM also renders chats of its own with no `model`, to learn how the base template acts."""
    context = current_context.get()
    is_vllms = context.lease and context.lease.versions and not getattr(request, "model", True)
    return ("", None) if is_vllms else (context.model, context.lease)


def _pickled_rows(inputs: Any) -> Iterator[Any]:
    """Each `prompt_embeds` among a completion's prompts or a chat's messages."""
    for given in inputs:
        if isinstance(given, bytes):
            yield given
        elif isinstance(given, dict) and isinstance(given.get("content"), list):
            for part in (part for part in given["content"] if isinstance(part, dict)):
                if part.get("type") == PROMPT_EMBEDS or PROMPT_EMBEDS in part:
                    yield part.get("data")


def _beam_search(config: Any, search: Any, *, prompt: Any, params: Any, **options: Any) -> Any:
    """vLLM runs a step for each of `max_tokens`, which it has fitted to the full context."""
    if prompt["type"] == "embeds":
        raise VLLMValidationError(f"use_beam_search cannot take {PROMPT_EMBEDS}; send text or ids")
    if config.logprobs_mode.startswith("raw"):
        # This changes no beam. vLLM would add a token to the logprobs, drawn without the seed.
        params.temperature = 0
    ticket = options.get("lora_request")
    if ticket and ticket.lease.vocabulary and ticket.lease.vocabulary.rules:
        raise VLLMValidationError(
            f"{quote(str(ticket.lease))} has stop strings, banned tokens or a least length in its "
            "generation settings, which beam search cannot follow; leave use_beam_search out"
        )
    if ticket and ticket.lease.selection.invocation:
        raise VLLMValidationError(
            f"{quote(str(ticket.lease))} is an activated LoRA, for which PEFT has no beam search; "
            "leave use_beam_search out"
        )
    if virtual_tokens := ticket.lease.selection.virtual_tokens if ticket else 0:
        room = room_to_generate(prompt, virtual_tokens, config.max_model_len)
        params.max_tokens = min(params.max_tokens, room)
    outputs = search(prompt=prompt, params=params, **options)
    return metered_search(outputs, current_context.get().account, len(prompt["prompt_token_ids"]))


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
