"""What the routes that this server adds to vLLM's have in common."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, get_args, get_origin

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ValidationError
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect

from adapter_commons.catalog.requests import Author
from adapter_commons.errors import (
    FieldError,
    OutageError,
    RefusalError,
    RequestError,
    first_complaint,
    quote,
)
from adapter_server.http.context import current_context
from adapter_server.http.errors import error_response
from adapter_server.replies import AdapterInfo

logger = logging.getLogger(__name__)
# A body up to this size takes less time than a thread would.
_SMALL_BYTES = 2**14
BodyT = TypeVar("BodyT", bound=BaseModel)


def own_router(tag: str, prefix: str = "/v1") -> APIRouter:
    """`AccessControl` has checked the key by now. The dependency only puts it into the schema."""
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        route_class=_OwnRoute,
        dependencies=[Depends(HTTPBearer(scheme_name="Key", auto_error=False))],
    )


class _OwnRoute(APIRoute):
    """Refuses query options and bodies that it would ignore, and answers refusals."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            try:
                self._check_query(request.query_params)
                # A route that reads a body documents it.
                if not self.openapi_extra:
                    self._check_is_empty(await request.body())
                return await handle(request)
            except RefusalError as error:
                if isinstance(error, OutageError):
                    logger.warning("A request failed: %r", error.__cause__ or error)
                return error_response(error)
            except ClientDisconnect:
                return error_response(RequestError("the body was cut short; send it again"))

        return checked

    def _check_is_empty(self, body: bytes) -> None:
        if b"".join(body.split()) not in (b"", b"{}", b"null"):
            known = ", ".join(field.alias for field in self.dependant.query_params)
            remedy = f"its options go into the query: {known}" if known else "leave it out"
            raise RequestError(f"this route takes no body, and nothing was done; {remedy}")

    def _check_query(self, given: QueryParams) -> None:
        known = {field.alias: field.field_info.annotation for field in self.dependant.query_params}
        for name in given:
            if name not in known:
                elsewhere = (
                    "its options go into the body" if self.openapi_extra else "it takes none"
                )
                remedy = f"its options are {', '.join(known)}" if known else elsewhere
                raise RequestError(f"this route has no query option {quote(name)}; {remedy}")
            takes_many = list in map(get_origin, (known[name], *get_args(known[name])))
            if given.getlist(name)[1:] and not takes_many:
                raise RequestError(f"the query option {quote(name)} is given twice; give it once")


def author_of(request: Request, model: str) -> Author:
    """Of a change to `model`. A proxy that compresses replies marks their ETags as weak."""
    caller = current_context.get().caller_who_manages(model)
    listed = request.headers.getlist("if-match")
    tags = [tag.strip().removeprefix("W/").strip('"') for tag in ",".join(listed).split(",")]
    etags = [tag if tag == "*" else f'"{tag}"' for tag in tags] if listed else ()
    if (unless := request.headers.getlist("if-none-match")) not in ([], ["*"]):
        raise RequestError("If-None-Match takes only *; send an ETag as If-Match")
    return Author(caller, etags, only_new=bool(unless))


def tagged(response: Response, info: AdapterInfo) -> AdapterInfo:
    """The tag covers what a change can alter, and not the counts, so no cache may rely on it."""
    if info.etag:
        response.headers.update({"ETag": info.etag, "Cache-Control": "no-store"})
    return info


async def parsed(request: Request, schema: type[BodyT]) -> BodyT:
    """Read as JSON whatever the content type, since `curl -d` calls it a form."""
    body = await request.body() or b"{}"
    try:
        if len(body) > _SMALL_BYTES:
            return await asyncio.to_thread(schema.model_validate_json, body)
        return schema.model_validate_json(body)
    except ValidationError as error:
        fields = schema.model_fields
        raise FieldError(
            f"the body is not valid ({first_complaint(error)}); send JSON with the fields "
            f"{', '.join(sorted(fields, key=lambda name: not fields[name].is_required()))}",
            error,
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
