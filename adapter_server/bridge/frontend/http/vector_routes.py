"""`POST /v1/embeddings`, and Cohere's `POST /v2/embed`."""

import asyncio
from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np
import torch
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field
from vllm.utils.serial_utils import tensor2binary

from adapter_commons.errors import RequestError
from adapter_commons.identity.encoding import NORMALIZE
from adapter_server.bridge.frontend.http.reading_routes import Addressed, ListReply, Usage, posted
from adapter_server.bridge.frontend.http.reply_ids import reply_id
from adapter_server.bridge.frontend.reading.embedder import Embedder
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.http.context import current_context
from adapter_server.http.routers import own_router
from adapter_server.queries.embedding import EmbedQuery
from adapter_server.queries.reading import Many
from adapter_server.serving.lease import Lease

Form = Literal["float", "base64", "binary", "ubinary"]
# The memory that one value takes, as a number and then in the reply's text.
_VALUE_BYTES: dict[Form, int] = {"float": 26, "base64": 10, "binary": 6, "ubinary": 6}


class EmbedBody(EmbedQuery, Addressed, extra="forbid"):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = Field(
        default="float32", description="Of the bytes in base64."
    )
    endianness: Literal["native", "big", "little"] = "native"
    use_activation: bool | None = Field(
        default=None, description="Whether to normalise the vectors. Default: as it was saved."
    )


class Vector(BaseModel):
    index: int
    object: Literal["embedding"] = "embedding"
    embedding: list[float] | str


class EmbedReply(ListReply):
    data: list[Vector]


class CohereBody(Addressed, extra="forbid"):
    texts: Many[str] = Field(min_length=1)
    input_type: str | None = Field(default=None, description="The name of a saved prompt.")
    output_dimension: int | None = Field(default=None, gt=0)
    embedding_types: list[Form] | None = Field(default=None, max_length=len(_VALUE_BYTES))
    truncate: Literal["START", "END"] | None = Field(
        default=None, description="The end that is cut off. Default: the saved one, or END."
    )
    max_tokens: int | None = Field(default=None, gt=0)
    priority: int = Field(default=0, gt=-(2**63), lt=2**63)

    def as_query(self) -> EmbedQuery:
        return EmbedQuery(
            input=self.texts,
            prompt_name=self.input_type,
            dimensions=self.output_dimension,
            truncate_prompt_tokens=self.max_tokens or -1,
            truncation_side=self.truncate and ("left" if self.truncate == "START" else "right"),
            priority=self.priority,
        )


class CohereReply(BaseModel):
    id: str
    model: str
    response_type: Literal["embeddings_by_type"] = "embeddings_by_type"
    texts: list[str]
    embeddings: dict[str, list[list[float] | str]] = {}
    meta: dict[str, dict[str, int | str]]


def vector_router(running: Running) -> APIRouter:
    router, ratings = own_router("Embedders", prefix=""), running.manager.ratings

    @posted(router, ["/v1/embeddings"], EmbedBody, EmbedReply)
    async def embed(body: EmbedBody, lease: Lease) -> Response:
        """Make a vector of each text. The reply's `model` names the version that made them."""
        embedder = _normalising(await Embedder.required(running, lease), body.use_activation)
        vectors, tokens = await _embed(embedder, body, [body.encoding_format])
        id, model = reply_id(ratings, f"embd-{body.request_id}"), running.name_of(lease)
        opening = ListReply(id=id, model=model, usage=Usage.of(tokens)).model_dump()

        def entry(index: int) -> object:
            values = _encoded(
                vectors[index], body.encoding_format, body.embed_dtype, body.endianness
            )
            return {"index": index, "object": "embedding", "embedding": values}

        return await _json(lambda: opening | {"data": _each(entry, len(vectors))})

    @posted(router, ["/v2/embed"], CohereBody, CohereReply)
    async def embed_as_cohere(body: CohereBody, lease: Lease) -> Response:
        """The same in Cohere's words."""
        embedder = await Embedder.required(running, lease)
        forms: list[Form] = body.embedding_types or ["float"]
        width = body.output_dimension or embedder.pooling.dimensions
        if width % 8 and {"binary", "ubinary"}.intersection(forms):
            raise RequestError(
                f"{width} values make no whole bytes; give a multiple of 8 as output_dimension"
            )
        vectors, tokens = await _embed(embedder, body.as_query(), forms)
        opening = CohereReply(
            id=reply_id(ratings, f"embd-{body.request_id}"),
            model=running.name_of(lease),
            texts=body.texts,
            meta={"api_version": {"version": "2"}, "billed_units": {"input_tokens": tokens}},
        ).model_dump()

        def all_as(form: Form) -> list[msgspec.Raw]:
            return _each(lambda index: _encoded(vectors[index], form), len(vectors))

        return await _json(lambda: opening | {"embeddings": {f: all_as(f) for f in forms}})

    return router


def _normalising(embedder: Embedder, is_wanted: bool | None) -> Embedder:
    pooling = embedder.pooling
    if is_wanted in (None, pooling.normalizes):
        return embedder
    stages = (*pooling.stages, NORMALIZE) if is_wanted else pooling.stages[:-1]
    return replace(embedder, pooling=replace(pooling, stages=stages))


async def _embed(
    embedder: Embedder, query: EmbedQuery, forms: Sequence[Form]
) -> tuple[torch.Tensor, int]:
    running = embedder.running
    width = max(running.base.embedding_width, embedder.pooling.dimensions)
    each, most = width * sum(_VALUE_BYTES[form] for form in forms), running.limits.max_reply_bytes
    if (size := each * len(query.inputs)) > most:
        raise RequestError(
            f"the reply has room for {most // each} vectors as {' and '.join(forms)}; split "
            "the request, or raise --max-reply-mib"
        )
    with current_context.get().budget.growing_by(lambda: size):
        return await embedder.embed(query, query.inputs, query.dimensions)


def _encoded(
    row: torch.Tensor, form: Form, dtype: str = "float32", order: str = "little"
) -> object:
    if form == "float":
        return row.tolist()
    if form == "base64":
        return b64encode(tensor2binary(row, dtype, order)).decode()
    # Each value's sign is one bit, and Cohere's signed bytes are its unsigned ones less 128.
    packed = np.packbits(row.numpy() >= 0).astype(np.int16)
    return (packed - 128 if form == "binary" else packed).tolist()


def _each(entry: Callable[[int], object], count: int) -> list[msgspec.Raw]:
    """A reply is encoded row by row, so that the event loop gets its turns."""
    return [msgspec.Raw(msgspec.json.encode(entry(index))) for index in range(count)]


async def _json(reply: Callable[[], object]) -> Response:
    content = await asyncio.to_thread(lambda: msgspec.json.encode(reply()))
    return Response(content, media_type="application/json")
