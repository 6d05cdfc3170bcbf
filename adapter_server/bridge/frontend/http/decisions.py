"""Has `/v1/systemone` and `/v1/decisions` find their labels with an adapter's own tokens."""

from copy import copy
from functools import partial
from typing import Any

from adapter_commons.errors import RequestError, quote
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.http.context import current_context


def decide_with_own_templates(state: Any) -> None:
    """Changes the handlers that `init_app_state` left in `state`. Few models have any."""
    if handler := getattr(state, "serving_structured_decisions", None):
        patches.SYSTEM_ONE.around(handler)(partial(_decide, handler))
    if handler := getattr(state, "openai_serving_decisions", None):
        patches.DECISIONS.around(handler)(partial(_decide, handler))


async def _decide(handler: Any, decide: Any, *args: Any, **kwargs: Any) -> Any:
    context = current_context.get()
    if context.lease and (context.lease.selection.has_chat_template or context.lease.vocabulary):
        handler = copy(handler)
        with as_vllm_errors():
            handler.strategy = await _for_template(copy(handler.strategy), context.model)
    return await decide.__func__(handler, *args, **kwargs)


async def _for_template(strategy: Any, model: str) -> Any:
    refusal = f"this route cannot use the chat template or tokenizer of {quote(model)}"
    # Other strategies make their prompts without the renderer.
    methods = (getattr(strategy, name, None) for name in ("read", "_generation_prompt"))
    if not all(getattr(m, "__qualname__", "").startswith("NextTokenStrategy.") for m in methods):
        raise RequestError(f"{refusal}, since this model has a format of its own; add it without")
    _, ids = await strategy._render(
        strategy._read_request(None), [{"role": "user", "content": "x"}]
    )
    strategy._generation_prompt = lambda: ids
    try:
        type(strategy).__init__(strategy, strategy.context)
    except ValueError as error:
        raise RequestError(f"{refusal} ({error}); use /v1/chat/completions") from error
    return strategy
