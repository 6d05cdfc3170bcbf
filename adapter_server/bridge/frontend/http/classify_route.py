"""`POST /classify`."""

import time
import uuid
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from adapter_server.bridge.frontend.classify import Classifier
from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.classification import Classification, ClassifyQuery
from adapter_server.http.context import current_context
from adapter_server.http.routers import documented, own_router, parsed


class ClassifyBody(ClassifyQuery):
    model: str | None = None
    user: str | None = None
    request_id: str = Field(default_factory=lambda: uuid.uuid4().hex)


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: Literal[0] = 0


class ClassifyReply(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    data: list[Classification]
    usage: Usage


def classify_router(running: Running) -> APIRouter:
    router = own_router("Classifiers", prefix="")

    @with_cancellation  # type: ignore[untyped-decorator]
    async def answer(body: ClassifyBody, raw_request: Request) -> ClassifyReply:
        lease = current_context.get().lease_on(body.model)
        data, tokens = await Classifier(running, lease).classify(body)
        usage = Usage(prompt_tokens=tokens, total_tokens=tokens)
        return ClassifyReply(
            id=f"classify-{body.request_id}", model=body.model or "", data=data, usage=usage
        )

    @router.post("/classify", openapi_extra=documented(ClassifyBody))
    async def classify(request: Request) -> ClassifyReply | None:
        """Score texts or chats with a classifier or a reward model."""
        with as_vllm_errors():
            reply: ClassifyReply | None = await answer(await parsed(request, ClassifyBody), request)
            return reply

    return router
