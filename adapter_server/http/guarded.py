"""What the routes behind the admin key share."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from adapter_commons.catalog.requests import Author
from adapter_commons.errors import OutageError, RefusalError, RequestError, first_complaint
from adapter_server.http.admin_access import AdminAccess, caller_of
from adapter_server.http.errors import error_response
from adapter_server.replies import AdapterInfo

logger = logging.getLogger(__name__)
BodyT = TypeVar("BodyT", bound=BaseModel)


def guarded_router(access: AdminAccess, tag: str, prefix: str = "/v1") -> APIRouter:
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        route_class=_guarded_by(access),
        dependencies=[Depends(HTTPBearer(scheme_name="Admin key", auto_error=False))],
    )


def _guarded_by(access: AdminAccess) -> type[APIRoute]:
    class GuardedRoute(APIRoute):
        """Checks access before anything is parsed, and answers refusals."""

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    access.check(request)
                    return await handle(request)
                except RefusalError as error:
                    if isinstance(error, OutageError):
                        logger.warning("An admin request failed: %r", error.__cause__ or error)
                    return error_response(error)
                except ClientDisconnect:
                    return error_response(RequestError("the body was cut short; send it again"))

            return guarded

    return GuardedRoute


def author_of(request: Request, model: str) -> Author:
    """Of a change to `model`. A proxy that compresses replies marks their ETags as weak."""
    (caller := caller_of(request)).check_sees(model)
    listed = request.headers.getlist("if-match")
    tags = [tag.strip().removeprefix("W/").strip('"') for tag in ",".join(listed).split(",")]
    etags = [tag if tag == "*" else f'"{tag}"' for tag in tags] if listed else ()
    return Author(caller, etags, only_new=request.headers.get("if-none-match") == "*")


def tagged(response: Response, info: AdapterInfo) -> AdapterInfo:
    """The tag covers what a change can alter, and not the counts, so no cache may rely on it."""
    if info.etag:
        response.headers.update({"ETag": info.etag, "Cache-Control": "no-store"})
    return info


async def parsed(request: Request, schema: type[BodyT]) -> BodyT:
    """Read as JSON whatever the content type, since `curl -d` calls it a form."""
    try:
        return schema.model_validate_json(await request.body() or b"{}")
    except ValidationError as error:
        fields = schema.model_fields
        raise RequestError(
            f"the body is not valid ({first_complaint(error)}); send JSON with the fields "
            f"{', '.join(sorted(fields, key=lambda name: not fields[name].is_required()))}"
        ) from error


def documented(*bodies: type[BaseModel], other: dict[str, Any] | None = None) -> dict[str, Any]:
    schemas = [inlined(body.model_json_schema()) for body in bodies]
    schema = {"oneOf": schemas} if len(schemas) > 1 else schemas[0]
    content = {"application/json": {"schema": schema}, **(other or {})}
    return {"requestBody": {"content": content}}


def inlined(schema: dict[str, Any]) -> Any:
    """A reference to `$defs` would point to the top of the OpenAPI document."""
    definitions = schema.pop("$defs", {})

    def resolved(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(resolved, node))
        if not isinstance(node, dict):
            return node
        target = definitions.get(node.get("$ref", "").rpartition("/")[2], {})
        return {k: resolved(value) for k, value in (target | node).items() if k != "$ref"}

    return resolved(schema)
