"""Gives each reply the id that feedback needs, and tells the log of it."""

from functools import partial
from typing import Any

from adapter_server.bridge.contract import frontend as patches
from adapter_server.http.context import current_context
from adapter_server.releases.feedback import Ratings

# vLLM puts these in front of the ids of each handler.
_STARTS = {
    "openai_serving_completion": "cmpl-",
    "openai_serving_chat": "chatcmpl-",
    "openai_serving_chat_batch": "chatcmpl-",
    "anthropic_serving_messages": "chatcmpl-",
}


def reply_id(ratings: Ratings, plain: str) -> str:
    """`plain` is the id that vLLM would give."""
    context = current_context.get()
    context.account.reply_id = ratings.reply_id(plain, context.lease) if context.lease else plain
    return context.account.reply_id


def name_replies(state: Any, ratings: Ratings) -> None:
    """Change the handlers that `init_app_state` left in `state`."""

    def without_start(start: str, choose: Any, *args: Any, **kwargs: Any) -> str:
        return reply_id(ratings, f"{start}{choose(*args, **kwargs)}").removeprefix(start)

    async def create_response(create: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        # A caller who names a response may fetch it by that name.
        if "request_id" in request.model_fields_set:
            current_context.get().account.reply_id = request.request_id
        else:
            request.request_id = reply_id(ratings, request.request_id)
        return await create(request, *args, **kwargs)

    for name, start in _STARTS.items():
        if handler := getattr(state, name):
            patches.REQUEST_ID.around(handler)(partial(without_start, start))
    if responses := state.openai_serving_responses:
        patches.NEW_RESPONSE.around(responses)(create_response)
