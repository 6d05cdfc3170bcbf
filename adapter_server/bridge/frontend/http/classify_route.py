"""`POST /classify` and `POST /v1/moderations`."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from adapter_server.bridge.frontend.http.reading_routes import Addressed, ListReply, Usage, posted
from adapter_server.bridge.frontend.http.reply_ids import reply_id
from adapter_server.bridge.frontend.reading.classifier import Classifier
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.http.routers import own_router
from adapter_server.queries.classification import Classification, ClassifyQuery
from adapter_server.queries.moderation import Categories, Moderation
from adapter_server.queries.reading import Many, Reading
from adapter_server.serving.lease import Lease


class ClassifyBody(ClassifyQuery, Addressed, extra="forbid"):
    pass


class ClassifyReply(ListReply):
    data: list[Classification]


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ModerateBody(Reading, Addressed, extra="forbid"):
    input: str | Many[str] | Many[_TextPart] = Field(
        min_length=1, description="A text, a list of texts, or the parts of one text."
    )

    @property
    def inputs(self) -> list[str]:
        if isinstance(self.input, str):
            return [self.input]
        texts = [each if isinstance(each, str) else each.text for each in self.input]
        return texts if isinstance(self.input[0], str) else ["\n".join(texts)]


class ModerateReply(BaseModel):
    id: str
    model: str
    results: list[Moderation]


def classify_router(running: Running) -> APIRouter:
    router, ratings = own_router("Classifiers", prefix=""), running.manager.ratings

    @posted(router, ["/classify"], ClassifyBody, ClassifyReply)
    async def classify(body: ClassifyBody, lease: Lease) -> ClassifyReply:
        """Score texts, pairs of texts or chats with a classifier or a reward model."""
        classifier = Classifier(running, lease)
        data, tokens = await classifier.classify(body, body.inputs, activates=body.use_activation)
        id, usage = reply_id(ratings, f"classify-{body.request_id}"), Usage.of(tokens)
        return ClassifyReply(id=id, model=body.model or "", data=data, usage=usage)

    @posted(router, ["/v1/moderations"], ModerateBody, ModerateReply)
    async def moderate(body: ModerateBody, lease: Lease) -> ModerateReply:
        """Flag texts with a classifier, whose labels are the categories."""
        classifier = Classifier(running, lease)
        classifier.check_reads(body.inputs[0])
        categories = Categories.of(classifier.classes, lease.who)
        found, _ = await classifier.classify(body, body.inputs)
        results = [categories.judge(each.probs) for each in found]
        return ModerateReply(
            id=reply_id(ratings, f"modr-{body.request_id}"), model=str(lease), results=results
        )

    return router
