"""Sends a request, and tells whether two replies are the same answer."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from benchmarks.crowd.requests import ACTIVATIONS, RERANK, Request

# The status that stands for no reply at all.
NO_REPLY = 599
_TOLERANCE = 1e-3
# These differ between any two runs, with the prefix cache, or between tokens that nearly tie.
_VOLATILE = {"id", "call_id", "request_id", "created", "created_at", "completed_at", "rank"}
_VOLATILE |= {"prompt_tokens_details", "input_tokens_details", "cache_salt", "metrics"}
_VOLATILE |= {"input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"}
# A stream's events carry these in pieces of any size.
_STREAMED = {"text", "content", "delta", "token_ids", "token_logprobs", "logprob", "finish_reason"}


@dataclass(frozen=True)
class Reply:
    # That of a stream's error event, if it has one.
    status: int
    content: Any


def send(http: httpx.Client, request: Request, salt: str, key: str) -> Reply:
    """Requests share cached blocks only if they have the same `salt`."""
    body = request.body if request.route == ACTIVATIONS else {"cache_salt": salt, **request.body}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    try:
        reply = http.post(request.route, content=json.dumps(body), headers=headers)
    except httpx.HTTPError as error:
        return Reply(NO_REPLY, repr(error))
    if not reply.is_success:
        return Reply(reply.status_code, reply.text[:400])
    if request.route == RERANK:
        # Documents that nearly tie may swap places.
        return Reply(200, [each["relevance_score"] for each in reply.json()["results"]])
    if "event-stream" not in reply.headers["Content-Type"]:
        return Reply(200, reply.json())
    events = [json.loads(x[6:]) for x in reply.text.split("\n") if x.startswith("data: {")]
    if error := next((event for event in events if "message" in event and "code" in event), None):
        return Reply(400 if error["code"] == "invalid_request_error" else 500, error)
    if error := next((event["error"] for event in events if event.get("error")), None):
        is_ours = error.get("type") in ("internal_error", "api_error", "InternalServerError")
        return Reply(error.get("code") or (500 if is_ours else 400), error)
    joined: dict[str, list[Any]] = defaultdict(list)
    for path, pieces in (piece for event in events for piece in _pieces(event, "")):
        joined[path] += pieces
    return Reply(200, {path: pieces for path, pieces in joined.items() if pieces})


def difference(one: Reply, other: Reply) -> str | None:
    if one.status != other.status:
        return f"status {one.status} ({str(one.content)[:200]}) against {other.status}"
    return next(_differences(one.content, other.content, ""), None) if one.status == 200 else None


def _pieces(value: Any, path: str) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(value, list):
        for item in value:
            yield from _pieces(item, path)
    elif isinstance(value, dict):
        for key in value.keys() - {"top_logprobs", "prompt_logprobs"}:
            yield from _pieces(value[key], f"{path}{value.get('index', '')}.{key}")
    elif value is not None and path.rpartition(".")[2] in _STREAMED:
        yield path, list(value) if isinstance(value, str) else [value]


def _differences(one: Any, other: Any, path: str) -> Iterator[str]:
    if (ours := _top(one, path)) is not None and (theirs := _top(other, path)) is not None:
        # Tokens that nearly tie may swap places, or drop out at the end.
        one, other = _without_tied_extra(ours, theirs), _without_tied_extra(theirs, ours)
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in sorted(one.keys() - _VOLATILE):
            yield from _differences(one[key], other[key], f"{path}.{key}")
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        for pair in zip(one, other, strict=True):
            yield from _differences(*pair, f"{path}[]")
    elif isinstance(one, float) and isinstance(other, float):
        is_nan = math.isnan(one) and math.isnan(other)
        if not is_nan and not math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
            yield f"{path}: {one} against {other}"
    elif one != other:
        yield f"{path}: {str(one)[:150]!r} against {str(other)[:150]!r}"


def _without_tied_extra(scores: list[float], others: list[float]) -> list[float]:
    """A position's own token is listed as one more when it loses a tie for the last place."""
    scores = sorted(scores)
    is_extra = len(scores) == len(others) + 1 > 1 and scores[1] - scores[0] <= _TOLERANCE
    return scores[is_extra:]


def _top(value: Any, path: str) -> list[float] | None:
    """The scores of one position's best tokens, in whichever form a route gives them."""
    if isinstance(value, dict) and path.endswith(("top_logprobs[]", "prompt_logprobs[]")):
        scores = list(value.values())
    elif isinstance(value, list) and path.endswith("[].top_logprobs"):
        scores = value
    else:
        return None
    return [score["logprob"] if isinstance(score, dict) else score for score in scores]
