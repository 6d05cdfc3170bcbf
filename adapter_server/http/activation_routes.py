"""`POST /v1/activations`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec
import safetensors.torch
import torch
from fastapi import APIRouter, Request, Response
from pydantic import Field

from adapter_server.activations.query import Activations, Query, tensor_key
from adapter_server.http.context import current_context
from adapter_server.http.routers import documented, own_router, parsed
from adapter_server.serving.lease import Lease

_BYTES_PER_VALUE = {"json": 24, "safetensors": 4}


class ActivationsBody(Query):
    model: str | None = None
    format: Literal["json", "safetensors"] = Field(default="json", description="Of the reply.")


def activation_router(compute: Callable[[Lease, Query, int], Awaitable[Activations]]) -> APIRouter:
    router = own_router("Activations")

    @router.post("/activations", openapi_extra=documented(ActivationsBody))
    async def activations(request: Request) -> Response:
        """Run the first layers only. Generation waits meanwhile."""
        body = await parsed(request, ActivationsBody)
        lease = current_context.get().lease_on(body.model)
        found = await compute(lease, body, _BYTES_PER_VALUE[body.format])
        encode = _as_json if body.format == "json" else _as_safetensors
        return await asyncio.to_thread(encode, found)

    return router


def _as_json(found: Activations) -> Response:
    reply = {"token_ids": found.token_ids, "layers": found.layers}
    # A head or a token at a time, since a Python float takes eight times the room.
    content = msgspec.json.encode(reply, enc_hook=lambda t: list(t) if t.ndim > 2 else t.tolist())
    return Response(content, media_type="application/json")


def _as_safetensors(found: Activations) -> Response:
    tensors = {
        tensor_key(layer, output): tensor
        for layer, outputs in found.layers.items()
        for output, tensor in outputs.items()
    }
    content = safetensors.torch.save({"token_ids": torch.tensor(found.token_ids), **tensors})
    return Response(content, media_type="application/octet-stream")
