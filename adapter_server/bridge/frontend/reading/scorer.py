"""Scores pairs of a query and a document, with a classifier of one label or with an embedder."""

import json
from collections.abc import Callable, Sequence

import torch

from adapter_commons.errors import RequestError
from adapter_commons.identity.encoding import Framing, Similarity
from adapter_server.bridge.frontend.reading.classifier import Classifier
from adapter_server.bridge.frontend.reading.embedder import Embedder
from adapter_server.bridge.frontend.reading.inputs import Inputs
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.queries.reading import Pair
from adapter_server.queries.scoring import PairsQuery
from adapter_server.serving.lease import Lease

_MEASURES: dict[Similarity, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cosine": torch.cosine_similarity,
    "dot": lambda one, other: (one * other).sum(1),
    "euclidean": lambda one, other: -(one - other).norm(dim=1),
    "manhattan": lambda one, other: -(one - other).abs().sum(1),
}


async def score(
    running: Running, lease: Lease, query: PairsQuery, pairs: Sequence[Pair]
) -> tuple[list[float], int]:
    """Also returns how many tokens it has read."""
    classes, embedder = lease.selection.classes, await Embedder.of(running, lease)
    if not (classes or embedder):
        raise RequestError(
            f"{lease.who} is no reranker; name a CrossEncoder, a classifier with one label, or an "
            "embedder"
        )
    if classes and classes.label_names[1:]:
        raise RequestError(
            f"{lease.who} has {classes}, and a score is one number; send pairs to POST /classify"
        )
    framing = embedder.framing if embedder else lease.selection.framing
    inputs = Inputs(running, lease, query, framing or Framing())
    pairs = await inputs.shortened(pairs, (query.max_tokens_per_query, query.max_tokens_per_doc))
    if embedder:
        return await _similarities(embedder, query, pairs)
    found, tokens = await Classifier(running, lease).classify(
        query, pairs, activates=query.use_activation
    )
    return [each.probs[0] for each in found], tokens


async def _similarities(
    embedder: Embedder, query: PairsQuery, pairs: Sequence[Pair]
) -> tuple[list[float], int]:
    """The texts are read as by `encode_query` and `encode_document`."""
    sides, tokens = [], 0
    variables = json.loads(embedder.framing.variables) | query.chat_variables
    for role, texts in zip(("query", "document"), zip(*pairs, strict=True), strict=True):
        changes: dict[str, object] = {"chat_template_kwargs": {"task": role} | variables}
        if role == "document" or (query.prompt_name is None and query.instruction is None):
            name = role if role in embedder.framing.prompt_names else None
            changes |= {"prompt_name": name, "instruction": None}
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        vectors, read = await embedder.embed(query.model_copy(update=changes), list(places))
        sides.append(vectors[[places[text] for text in texts]])
        tokens += read
    measure = _MEASURES[embedder.pooling.similarity]
    # Products of float32 values may overflow.
    return measure(sides[0].double(), sides[1].double()).tolist(), tokens
