"""Renders the Python API's prompts and chats, as vLLM's own `LLM` does.

vLLM's multimodal cache is skipped, since a whole batch is rendered before any of it is sent.
"""

import operator
from collections.abc import Awaitable, Callable
from typing import Any

from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer
from vllm.renderers.inputs.preprocess import parse_model_prompt

from adapter_commons.errors import RequestError
from adapter_server.bridge.frontend.generation.chat_style import ChatStyle
from adapter_server.bridge.frontend.generation.request import EngineInput
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.serving.lease import Lease
from prompt_adapter.soft.inline import PROMPT_EMBEDS, checked_rows

Render = Callable[[Any, Lease], Awaitable[EngineInput]]
_IDS = "prompt_token_ids"


async def completion(
    running: Running, tokenization: dict[str, Any], prompt: Any, lease: Lease
) -> EngineInput:
    own = running.client.vocabularies.of(lease)
    renderer, config = own.renderer, own.model_config
    if isinstance(prompt, list):
        prompt = _plain_ids(prompt)
    if isinstance(prompt, dict) and prompt.get(_IDS) is not None:
        prompt = {**prompt, _IDS: _plain_ids(prompt[_IDS])}
    if isinstance(prompt, dict) and PROMPT_EMBEDS in prompt:
        if not config.enable_prompt_embeds:
            raise RequestError(f"{PROMPT_EMBEDS} is closed; pass enable_prompt_embeds=True to LLM")
        rows = checked_rows(PROMPT_EMBEDS, prompt[PROMPT_EMBEDS], running.base)
        prompt = {**prompt, PROMPT_EMBEDS: rows}
    params = renderer.default_cmpl_tok_params.with_kwargs(**tokenization)
    rendered: list[EngineInput] = await renderer.render_cmpl_async(
        [parse_model_prompt(config, prompt)], params, skip_mm_cache=True
    )
    return rendered[0]


def _plain_ids(ids: Any) -> list[int]:
    """The engine stops reading requests for good if an id is anything but an `int`."""
    try:
        return [operator.index(id) for id in ids]
    except TypeError as error:
        raise RequestError(
            "token ids must be whole numbers; give one flat list, array or tensor for each prompt"
        ) from error


async def chat(running: Running, style: ChatStyle, messages: Any, lease: Lease) -> EngineInput:
    renderer, params = await _for_chats(running, style, lease)
    tokenization = renderer.default_chat_tok_params.with_kwargs(add_special_tokens=False)
    rendered: list[EngineInput] = (
        await renderer.render_chat_async([messages], params, tokenization, skip_mm_cache=True)
    )[1]
    return rendered[0]


async def chat_text(
    running: Running, style: ChatStyle, messages: Any, lease: Lease
) -> str | list[int]:
    """Of any length. Some tokenizers give only token ids."""
    renderer, params = await _for_chats(running, style, lease)
    prompt = (await renderer.render_messages_async(messages, params))[1]
    return list(prompt[_IDS]) if _IDS in prompt else str(prompt["prompt"])


async def _for_chats(running: Running, style: ChatStyle, lease: Lease) -> tuple[Any, ChatParams]:
    renderer, template = running.client.vocabularies.of(lease).renderer, style.chosen_template
    is_hf, has_tools = isinstance(renderer, HfRenderer), style.variables["tools"] is not None
    if template is None:
        template = await running.templates.own(renderer, lease.selection, has_tools=has_tools)
        if template:
            renderer = running.templates.renderer(renderer, str(lease), template, None)
    tokenize = not is_hf or running.client.model_config.enable_prompt_embeds
    return renderer, ChatParams(
        chat_template=template or style.engine_template,
        chat_template_content_format=style.content_format,
        chat_template_kwargs={**style.variables, "tokenize": tokenize},
    )
