"""OpenAI's batch lines: a request in the input, and a result in the output."""

import hashlib
from typing import Any, NamedTuple

import httpx
import msgspec

from adapter_commons.errors import quote
from adapter_server.client.sending import is_json

# Each route that takes prompts and applies `model`.
ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"),
    *("/v1/moderations", "/v1/chat/completions/batch", "/v1/messages", "/v1/messages/count_tokens"),
    *("/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/v2/embed"),
    *("/tokenize", "/detokenize", "/generative_scoring", "/invocations", "/v1/activations"),
    *("/v1/systemone", "/v1/decisions", "/cohere/v2/chat", "/inference/v1/generate"),
    *("/v1/completions/derender", "/v1/chat/completions/derender"),
)
_FORM = "each line needs `custom_id`, `url` and `body`"


class Row(NamedTuple):
    # The result's. It follows from the row's content, so that a later run finds the result again.
    id: str
    line: int
    custom_id: str | None
    model: str
    url: str
    body: bytes
    # Why it is not sent.
    fault: str | None


class _Request(msgspec.Struct):
    custom_id: str
    url: str
    body: dict[str, Any]
    method: str = "POST"


class Result(msgspec.Struct):
    """As much of an output line as a later run needs."""

    id: str
    custom_id: str | None
    error: msgspec.Raw

    @property
    def has_failed(self) -> bool:
        return bytes(self.error) != b"null"


def row_of(text: str, line: int) -> Row:
    content, custom_id = text.encode(errors="surrogateescape"), None
    try:
        given = msgspec.json.decode(content)
        if isinstance(given, dict) and isinstance(given.get("custom_id"), str):
            custom_id = given["custom_id"]
        request = msgspec.convert(given, _Request)
    except (msgspec.DecodeError, RecursionError) as error:
        return refused(line, custom_id, f"it is not a request ({error}); {_FORM}")
    except UnicodeDecodeError:
        return refused(line, None, "it is not UTF-8; save the file in that encoding")
    if request.method.upper() != "POST" or request.url not in ROUTES:
        route = quote(f"{request.method} {request.url}")
        return refused(
            line, custom_id, f"a batch has no route {route}; use one such as POST {ROUTES[0]}"
        )
    if request.body.get("stream") or request.body.get("background"):
        return refused(
            line, custom_id, "a batch waits for whole replies; leave out `stream` and `background`"
        )
    # The order of a body's keys counts, since a schema's does.
    body, model = msgspec.json.encode(request.body), str(request.body.get("model") or "")
    id = _id(msgspec.json.encode([custom_id, request.url]) + body)
    return Row(id, line, custom_id, model, request.url, body, None)


def refused(line: int, custom_id: str | None, reason: str) -> Row:
    fault = f"line {line}: {reason}"
    return Row(_id(msgspec.json.encode([custom_id, fault])), line, custom_id, "", "", b"", fault)


def result_line(row: Row, reply: httpx.Response | None) -> bytes:
    """A refusal is in `response`, as OpenAI has it, and also in `error`, as vLLM has it."""
    response, error = None, {"code": "invalid_request", "message": row.fault} if row.fault else None
    if reply is not None:
        response = {
            "status_code": reply.status_code,
            "request_id": reply.headers.get("X-Request-Id"),
        }
        response |= {"versions": reply.headers.get("X-Adapter-Versions"), "body": _body(reply)}
        if not reply.is_success:
            error = {"code": str(reply.status_code), "message": f"line {row.line}: {_cause(reply)}"}
    found = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
    return msgspec.json.encode(found) + b"\n"


def _body(reply: httpx.Response) -> msgspec.Raw | bytes | str:
    """Bytes become base64."""
    if not is_json(reply):
        return reply.content if reply.is_success else reply.text
    # JSON has line breaks only between its values.
    return msgspec.Raw(reply.content.replace(b"\n", b"").replace(b"\r", b""))


def _cause(reply: httpx.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return reply.text


def _id(content: bytes) -> str:
    return f"batch_req_{hashlib.sha256(content).hexdigest()[:32]}"
