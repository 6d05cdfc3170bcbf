"""Makes vLLM's length checks and truncation count virtual tokens.

They run while a request is rendered, before any stream starts. So a request with a soft prompt
is rendered for a shorter context.
"""

from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any

from vllm.exceptions import VLLMValidationError

from adapter_commons.errors import quote
from adapter_server.engine.vllm_errors import as_vllm_errors
from adapter_server.http.vllm_models import Tickets
from prompt_adapter.vllm_request import room_to_generate


def count_virtual_tokens(state: Any, tickets: Tickets) -> None:
    """Change the `OnlineRenderer` that `init_app_state` left in `state`."""
    renderer = state.online_renderer
    plain = copy(renderer)
    # Counting the tokens of a text has no context limit.
    state.serving_tokenization.online_renderer = plain
    for method in ("preprocess_chat", "preprocess_cmpl"):
        setattr(renderer, method, _in_shorter_context(plain, method, tickets))


def _in_shorter_context(plain: Any, method: str, tickets: Tickets) -> Callable[..., Awaitable[Any]]:
    async def preprocess(request: Any, *args: Any, **kwargs: Any) -> Any:
        ticket = tickets.get(getattr(request, "model", None) or "")
        virtual_tokens = ticket.selection.virtual_tokens if ticket else 0
        if not virtual_tokens:
            return await getattr(plain, method)(request, *args, **kwargs)

        full_length = plain.model_config.max_model_len
        shorter = copy(plain)
        shorter.model_config = copy(plain.model_config)
        shorter.model_config.max_model_len = full_length - virtual_tokens
        try:
            rendered = await getattr(shorter, method)(request, *args, **kwargs)
        except VLLMValidationError as error:
            if str(full_length - virtual_tokens) not in error.args[0]:
                raise
            raise VLLMValidationError(
                f"{error.args[0]} {quote(request.model)} takes {virtual_tokens} of the base "
                f"model's {full_length} positions as virtual tokens.",
                parameter=error.parameter,
            ) from error
        with as_vllm_errors():
            for prompt in rendered[1] if method == "preprocess_chat" else rendered:
                room_to_generate(prompt, virtual_tokens, full_length)
        return rendered

    return preprocess
