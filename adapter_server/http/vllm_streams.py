"""Ends a stream that is refused midway with an error event that says why.

vLLM's Responses route would drop the connection. In 0.32 its Messages route would report that it
cannot parse its own error.
"""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.exceptions import GracefulHTTPError, VLLMClientError

_ERROR = 'data: {"error"'


def explain_stream_errors(state: Any) -> None:
    """Change the handlers that `init_app_state` left in `state`."""
    if responses := state.openai_serving_responses:
        _explain_in_responses(responses)
    if messages := state.anthropic_serving_messages:
        _explain_in_messages(messages)


def _explain_in_responses(handler: Any) -> None:
    plain = handler.responses_stream_generator

    async def events(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        count = 0
        try:
            async with aclosing(plain(*args, **kwargs)) as stream:
                async for event in stream:
                    count += 1
                    yield event
        # Outside of a stream, vLLM answers a `ValueError` with 400 too.
        except (VLLMClientError, ValueError, GracefulHTTPError) as error:
            is_mistake = not isinstance(error, GracefulHTTPError)
            code = "invalid_request_error" if is_mistake else "server_error"
            yield ResponseErrorEvent(
                type="error", code=code, message=str(error), param=None, sequence_number=count
            )

    handler.responses_stream_generator = events


def _explain_in_messages(handler: Any) -> None:
    plain = handler.message_stream_converter

    async def events(chunks: Any, *args: Any, **kwargs: Any) -> AsyncIterator[str]:
        errors = []

        async def until_an_error() -> AsyncIterator[Any]:
            async with aclosing(chunks):
                async for chunk in chunks:
                    if isinstance(chunk, str) and chunk.startswith(_ERROR):
                        errors.append(json.loads(chunk.removeprefix("data: "))["error"])
                        return
                    yield chunk

        async for event in plain(until_an_error(), *args, **kwargs):
            yield event
        for error in errors:
            kind = "invalid_request_error" if error["code"] < 500 else "api_error"
            data = {"type": "error", "error": {"type": kind, "message": error["message"]}}
            yield f"event: error\ndata: {json.dumps(data)}\n\n"

    handler.message_stream_converter = events
