"""`POST /rerank` and `POST /score`, under vLLM's and Cohere's paths."""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel

from adapter_server.bridge.frontend.http.reading_routes import Addressed, ListReply, Usage, posted
from adapter_server.bridge.frontend.http.reply_ids import reply_id
from adapter_server.bridge.frontend.reading.scorer import score
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.http.routers import own_router
from adapter_server.queries.scoring import RerankQuery, ScoreQuery
from adapter_server.serving.lease import Lease


class RerankBody(RerankQuery, Addressed, extra="forbid"):
    pass


class Ranked(BaseModel):
    index: int
    document: dict[str, Any] | None
    relevance_score: float


class RerankReply(BaseModel):
    id: str
    model: str
    usage: Usage
    results: list[Ranked]


class ScoreBody(ScoreQuery, Addressed, extra="forbid"):
    # vLLM's own examples send it.
    encoding_format: Literal["float"] = "float"


class Scored(BaseModel):
    index: int
    object: Literal["score"] = "score"
    score: float


class ScoreReply(ListReply):
    data: list[Scored]


def rerank_router(running: Running) -> APIRouter:
    router, ratings = own_router("Rerankers", prefix=""), running.manager.ratings

    @posted(router, ["/rerank", "/v1/rerank", "/v2/rerank"], RerankBody, RerankReply)
    async def rerank(body: RerankBody, lease: Lease) -> RerankReply:
        """Order documents by their relevance to a query, the best first."""
        scores, tokens = await score(running, lease, body, body.inputs)

        def ranked(at: int) -> Ranked:
            given = body.documents[at]
            document = {"text": given} if isinstance(given, str) else given
            shown = document if body.return_documents else None
            return Ranked(index=at, document=shown, relevance_score=scores[at])

        best = sorted(range(len(scores)), key=lambda at: -scores[at])[: body.top_n or None]
        id, model = reply_id(ratings, f"rerank-{body.request_id}"), running.name_of(lease)
        return RerankReply(id=id, model=model, usage=Usage.of(tokens), results=[*map(ranked, best)])

    @posted(router, ["/score", "/v1/score"], ScoreBody, ScoreReply)
    async def score_pairs(body: ScoreBody, lease: Lease) -> ScoreReply:
        """Score pairs of a query and a document, in their order."""
        scores, tokens = await score(running, lease, body, body.inputs)
        data = [Scored(index=at, score=value) for at, value in enumerate(scores)]
        id, model = reply_id(ratings, f"score-{body.request_id}"), running.name_of(lease)
        return ScoreReply(id=id, model=model, usage=Usage.of(tokens), data=data)

    return router
