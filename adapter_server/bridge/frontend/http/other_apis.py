"""Mends the routes of the Responses and Messages APIs.

A stream that is refused midway ends with an error event that says why.
"""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from openai.types.responses import ResponseErrorEvent, ResponseOutputMessage
from vllm.entrypoints.openai.responses import utils
from vllm.exceptions import GracefulHTTPError, VLLMClientError

from adapter_server.bridge.contract import frontend as patches

_ERROR = 'data: {"error"'


def mend_other_apis(state: Any) -> None:
    """Change the handlers that `init_app_state` left in `state`."""
    patches.EARLIER_REPLY.around(utils)(_with_all_parts)
    if responses := state.openai_serving_responses:
        patches.RESPONSES_STREAM.around(responses)(_responses_events)
    if messages := state.anthropic_serving_messages:
        patches.MESSAGES_STREAM.around(messages)(_messages_events)


def _with_all_parts(convert: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
    given = item.model_dump() if isinstance(item, ResponseOutputMessage) else item
    is_reply = isinstance(given, dict) and given.get("role") == "assistant"
    if is_reply and isinstance(parts := given.get("content"), list):
        texts = [p.get("text", p.get("refusal")) if isinstance(p, dict) else p for p in parts]
        if all(isinstance(text, str) for text in texts):
            item = {**given, "content": "".join(map(str, texts))}
    return convert(item, *args, **kwargs)


async def _responses_events(plain: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    count = 0
    try:
        async with aclosing(plain(*args, **kwargs)) as stream:
            async for event in stream:
                count += 1
                yield event
    # Outside of a stream, vLLM answers a `ValueError` with 400 too.
    except (VLLMClientError, ValueError, GracefulHTTPError) as error:
        code = "server_error" if isinstance(error, GracefulHTTPError) else "invalid_request_error"
        yield ResponseErrorEvent(
            type="error", code=code, message=str(error), param=None, sequence_number=count
        )


async def _messages_events(plain: Any, chunks: Any) -> AsyncIterator[str]:
    errors = []

    async def until_an_error() -> AsyncIterator[Any]:
        async with aclosing(chunks):
            async for chunk in chunks:
                if isinstance(chunk, str) and chunk.startswith(_ERROR):
                    errors.append(json.loads(chunk.removeprefix("data: "))["error"])
                    return
                yield chunk

    async for event in plain(until_an_error()):
        yield event
    for error in errors:
        kind = "invalid_request_error" if error["code"] < 500 else "api_error"
        data = {"type": "error", "error": {"type": kind, "message": error["message"]}}
        yield f"event: error\ndata: {json.dumps(data)}\n\n"
