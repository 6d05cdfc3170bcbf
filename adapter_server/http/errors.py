"""Replies to a refusal in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from adapter_commons.errors import FieldError, MethodError, RefusalError, UnauthorizedError


def error_response(error: RefusalError) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, UnauthorizedError) else {}
    if isinstance(error, MethodError):
        headers["Allow"] = ", ".join(error.allowed)
    return JSONResponse({"error": _described(error)}, error.status, headers)


def error_event(error: RefusalError) -> dict[str, Any]:
    """The Responses API has the fields at the top, and the other APIs have them under `error`."""
    code = "server_error" if error.status >= 500 else "invalid_request_error"
    top = {"type": "error", "code": code, "message": str(error), "param": None}
    return {**top, "error": _described(error)}


def _described(error: RefusalError) -> dict[str, Any]:
    kind = error.status.phrase.replace(" ", "") + "Error"
    found = {"message": str(error), "type": kind, "param": None, "code": error.status.value}
    if isinstance(error, FieldError):
        found |= {"param": error.field, "complaint": error.complaint}
    return found
