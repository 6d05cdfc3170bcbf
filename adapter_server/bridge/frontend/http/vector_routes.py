"""`POST /v1/embeddings`."""

import asyncio
from base64 import b64encode
from typing import Literal

import msgspec
import torch
from fastapi import APIRouter, Response
from pydantic import BaseModel

from adapter_commons.errors import RequestError
from adapter_server.bridge.frontend.http.reading_routes import Addressed, ListReply, Usage, posted
from adapter_server.bridge.frontend.http.reply_ids import reply_id
from adapter_server.bridge.frontend.reading.embedder import Embedder
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.http.context import current_context
from adapter_server.http.routers import own_router
from adapter_server.queries.embedding import EmbedQuery
from adapter_server.serving.lease import Lease

# The memory that one value takes, as a number and then in the reply's text.
_VALUE_BYTES = {"float": 26, "base64": 10}


class EmbedBody(EmbedQuery, Addressed, extra="forbid"):
    encoding_format: Literal["float", "base64"] = "float"


class Vector(BaseModel):
    index: int
    object: Literal["embedding"] = "embedding"
    embedding: list[float] | str


class EmbedReply(ListReply):
    data: list[Vector]


def vector_router(running: Running) -> APIRouter:
    router, ratings = own_router("Embedders"), running.manager.ratings

    @posted(router, ["/embeddings"], EmbedBody, EmbedReply)
    async def embed(body: EmbedBody, lease: Lease) -> Response:
        """Make a vector of each text. The reply's `model` names the version that made them."""
        embedder = await Embedder.required(running, lease)
        width = max(running.base.embedding_width, embedder.pooling.dimensions)
        each, most = width * _VALUE_BYTES[body.encoding_format], running.limits.max_reply_bytes
        if (size := each * len(body.inputs)) > most:
            raise RequestError(
                f"the reply has room for {most // each} vectors as {body.encoding_format}; split "
                "the request, or raise --max-reply-mib"
            )
        with current_context.get().budget.growing_by(lambda: size):
            vectors, tokens = await embedder.embed(body, body.inputs, body.dimensions)
        id, model = reply_id(ratings, f"embd-{body.request_id}"), running.name_of(lease)
        opening = ListReply(id=id, model=model, usage=Usage.of(tokens))
        content = await asyncio.to_thread(_reply, opening, vectors, body.encoding_format)
        return Response(content, media_type="application/json")

    return router


def _reply(opening: ListReply, vectors: torch.Tensor, form: str) -> bytes:
    """It is encoded row by row, so that the event loop gets its turns."""

    def encoded(index: int) -> msgspec.Raw:
        row = vectors[index].numpy()
        values = row.tolist() if form == "float" else b64encode(row.tobytes()).decode()
        entry = {"index": index, "object": "embedding", "embedding": values}
        return msgspec.Raw(msgspec.json.encode(entry))

    return msgspec.json.encode(
        opening.model_dump() | {"data": [*map(encoded, range(len(vectors)))]}
    )
