"""What the routes of classifiers, rerankers and embedders have in common."""

import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.http.context import current_context
from adapter_server.http.routers import documented, parsed
from adapter_server.serving.lease import Lease


class Addressed(BaseModel):
    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    request_id: str = Field(default_factory=lambda: uuid.uuid4().hex)


BodyT = TypeVar("BodyT", bound=Addressed)


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: Literal[0] = 0

    @classmethod
    def of(cls, tokens: int) -> "Usage":
        return cls(prompt_tokens=tokens, total_tokens=tokens)


class ListReply(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    usage: Usage


def posted(
    router: APIRouter, paths: Sequence[str], body: type[BodyT], reply: type[BaseModel]
) -> Callable[[Callable[[BodyT, Lease], Awaitable[Any]]], None]:
    """A decorator. Its function answers a body with the lease on its `model`, while the client
    stays."""

    def add(answer: Callable[[BodyT, Lease], Awaitable[Any]]) -> None:
        @with_cancellation  # type: ignore[untyped-decorator]
        async def leased(given: BodyT, raw_request: Request) -> Any:
            return await answer(given, current_context.get().lease_on(given.model))

        async def route(request: Request) -> Any:
            with as_vllm_errors():
                return await leased(await parsed(request, body), request)

        for path in paths:
            router.add_api_route(
                path,
                route,
                methods=["POST"],
                name=answer.__name__,
                description=answer.__doc__,
                response_model=reply | None,
                response_model_exclude_none=True,
                openapi_extra=documented(body),
            )

    return add
