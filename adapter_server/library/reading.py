"""Classifies, embeds or scores a list of inputs, each with its own adapter."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from adapter_server.bridge.frontend.generation.pool import work_through
from adapter_server.bridge.frontend.reading import scorer
from adapter_server.bridge.frontend.reading.classifier import Classifier
from adapter_server.bridge.frontend.reading.embedder import Embedder
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.queries.classification import Classification, ClassifyQuery
from adapter_server.queries.embedding import Embedding, EmbedQuery
from adapter_server.queries.scoring import Score, ScoreQuery
from adapter_server.serving.lease import Lease

_ADAPTERS_AT_ONCE = 64
AnswerT = TypeVar("AnswerT", Classification, Embedding, Score)
# Answers some of a query's inputs with one adapter.
Read = Callable[[Running, Lease, Any, list[Any]], Awaitable[list[AnswerT]]]


async def read_each(
    running: Running, read: Read[AnswerT], query: Any, names: Sequence[str | None]
) -> list[AnswerT]:
    """In the order of the inputs. One refusal ends them all."""
    places: dict[str | None, list[int]] = defaultdict(list)
    for at, name in enumerate(names):
        places[name].append(at)
    found: dict[int, AnswerT] = {}
    inputs = query.inputs

    async def answer(name: str | None) -> None:
        async with running.client.lease(name) as lease:
            for each in await read(running, lease, query, [inputs[at] for at in places[name]]):
                each.index = places[name][each.index]
                found[each.index] = each

    await work_through(list(places), answer, _ADAPTERS_AT_ONCE)
    return [found[at] for at in range(len(names))]


async def classify(
    running: Running, lease: Lease, query: ClassifyQuery, inputs: list[Any]
) -> list[Classification]:
    classifier = Classifier(running, lease)
    return (await classifier.classify(query, inputs, activates=query.use_activation))[0]


async def embed(
    running: Running, lease: Lease, query: EmbedQuery, inputs: list[Any]
) -> list[Embedding]:
    embedder = await Embedder.required(running, lease)
    vectors, _ = await embedder.embed(query, inputs, query.dimensions)
    model = running.name_of(lease)
    return [
        Embedding(index=at, embedding=row, model=model) for at, row in enumerate(vectors.tolist())
    ]


async def score(
    running: Running, lease: Lease, query: ScoreQuery, inputs: list[Any]
) -> list[Score]:
    scores, _ = await scorer.score(running, lease, query, inputs)
    model = running.name_of(lease)
    return [Score(index=at, score=value, model=model) for at, value in enumerate(scores)]
