"""Mends the routes of the Responses and Messages APIs.

A stream that is refused midway ends with an error event that says why, and one with logprobs
has those of every token. A response that was aborted says so.
"""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from copy import copy
from dataclasses import replace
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
        patches.WHOLE_RESPONSE.around(responses)(_with_true_status)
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


async def _with_true_status(
    plain: Any, request: Any, params: Any, contexts: Any, context: Any, *args: Any, **kwargs: Any
) -> Any:
    response = await plain(request, params, contexts, context, *args, **kwargs)
    end = final.outputs[0] if (final := getattr(context, "final_output", None)) else context
    if getattr(end, "finish_reason", None) == "abort" and hasattr(response, "status"):
        response.status = "cancelled"
    return response


async def _responses_events(
    plain: Any, request: Any, params: Any, contexts: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    count = 0
    if request.is_include_output_logprobs():
        contexts = _each_with_text(contexts)
    try:
        async with aclosing(plain(request, params, contexts, *args, **kwargs)) as stream:
            async for event in stream:
                count += 1
                yield event
    # Outside of a stream, vLLM answers a `ValueError` with 400 too.
    except (VLLMClientError, ValueError, GracefulHTTPError) as error:
        code = "server_error" if isinstance(error, GracefulHTTPError) else "invalid_request_error"
        yield ResponseErrorEvent(
            type="error", code=code, message=str(error), param=None, sequence_number=count
        )


async def _each_with_text(contexts: Any) -> AsyncIterator[Any]:
    """vLLM drops the logprobs of an output that has no text, such as half of a character.

    So that joins a neighbour, and each output waits until the next with text has come.
    """
    held = None
    async with aclosing(contexts):
        async for context in contexts:
            if not (new := getattr(context, "last_output", None)) or not new.outputs:
                yield context
            elif held and held.outputs[0].text and new.outputs[0].text:
                context.last_output, held = held, new
                yield context
                context.last_output = new
            else:
                held = _joined(held, new) if held else new
    if held:
        context.last_output = held
        yield context


def _joined(earlier: Any, later: Any) -> Any:
    first, second, both = earlier.outputs[0], later.outputs[0], copy(later)
    ids = [*first.token_ids, *second.token_ids]
    scores = [*(first.logprobs or ()), *(second.logprobs or ())]
    both.outputs = [replace(second, text=first.text + second.text, token_ids=ids, logprobs=scores)]
    return both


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
