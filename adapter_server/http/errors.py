"""Replies to a refusal in OpenAI's shape."""

from starlette.responses import JSONResponse

from adapter_commons.errors import RefusalError, UnauthorizedError


def error_response(error: RefusalError) -> JSONResponse:
    kind = error.status.phrase.replace(" ", "") + "Error"
    body = {"message": str(error), "type": kind, "param": None, "code": error.status.value}
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, UnauthorizedError) else None
    return JSONResponse({"error": body}, error.status, headers)
