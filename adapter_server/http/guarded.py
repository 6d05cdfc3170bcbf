"""What the routes behind the admin key share."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from adapter_commons.errors import OutageError, RefusalError, RequestError, first_complaint
from adapter_server.http.admin_access import AdminAccess
from adapter_server.http.errors import error_response

logger = logging.getLogger(__name__)
BodyT = TypeVar("BodyT", bound=BaseModel)


def guarded_router(access: AdminAccess, tag: str) -> APIRouter:
    return APIRouter(
        prefix="/v1",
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
    schemas = [body.model_json_schema() for body in bodies]
    schema = {"oneOf": schemas} if len(schemas) > 1 else schemas[0]
    content = {"application/json": {"schema": schema}, **(other or {})}
    return {"requestBody": {"content": content}}
