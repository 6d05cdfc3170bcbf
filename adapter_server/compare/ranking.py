"""Measures how high an embedder or a reranker puts the texts that answer a query."""

import random
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import dist, hypot, log2
from operator import mul, sub

from adapter_server.client.api import Json
from adapter_server.client.sending import Sender
from adapter_server.compare.examples import Ranked
from adapter_server.compare.measures import Observation

# A reranker reads each candidate again for each query, and an embedder reads it once.
CANDIDATES_OF_EMBEDDERS, CANDIDATES_OF_RERANKERS = 100, 10
_CUT = 10
_Vector = Sequence[float]
_SIMILARITIES: dict[str, Callable[[_Vector, _Vector], float]] = {
    "cosine": lambda a, b: sum(map(mul, a, b)) / (hypot(*a) * hypot(*b) or 1),
    "dot": lambda a, b: sum(map(mul, a, b)),
    "euclidean": lambda a, b: -dist(a, b),
    "manhattan": lambda a, b: -sum(map(abs, map(sub, a, b))),
}


def with_candidates(rows: Mapping[int, Ranked], count: int) -> dict[int, Ranked]:
    """Texts of other rows fill each row up to `count` candidates, the same for every model."""
    texts = sorted({text for row in rows.values() for text in row.positives + row.negatives})
    answers: dict[str, set[str]] = {}
    for row in rows.values():
        answers.setdefault(row.query, set()).update(row.positives)

    def filled(row: Ranked) -> Ranked:
        own = answers[row.query].union(row.negatives)
        drawn = random.Random(row.query).sample(texts, min(count + len(own), len(texts)))
        room = max(count - len(row.positives) - len(row.negatives), 0)
        others = [text for text in drawn if text not in own][:room]
        return Ranked(row.query, row.positives, row.negatives + others)

    return {line: filled(row) for line, row in rows.items()}


class Ranker:
    def __init__(self, sender: Sender, model: str, card: Json) -> None:
        self._sender, self._model, self._card = sender, model, card
        self._vector = cache(self._embed)

    def ranked(self, row: Ranked) -> Observation:
        texts = row.negatives + row.positives
        scores = self._scores(row.query, texts)
        # The sort is stable, so a model that scores all texts alike puts the positives last.
        order = sorted(range(len(texts)), key=lambda at: -scores[at])
        ranks = [rank for rank, at in enumerate(order, 1) if at >= len(row.negatives)]
        best = _gain(range(1, len(ranks) + 1))
        found = Observation(answer=texts[order[0]])
        found.note(ndcg_at_10=_gain(ranks) / best, mrr=1 / ranks[0])
        return found

    def _scores(self, query: str, texts: list[str]) -> list[float]:
        if self._card.get("classes"):
            body = {"queries": query, "documents": texts, "use_activation": False}
            reply = self._sender.call("/score", model=self._model, **body)
            return [each["score"] for each in reply["data"]]
        similarity = _SIMILARITIES[self._card.get("similarity") or "cosine"]
        asked = self._vector(query, "query")
        return [similarity(asked, self._vector(text, "document")) for text in texts]

    def _embed(self, text: str, role: str) -> _Vector:
        """As `/score` reads it."""
        name = role if role in (self._card.get("prompt_names") or ()) else None
        body = {"input": text, "prompt_name": name, "chat_template_kwargs": {"task": role}}
        reply = self._sender.call("/v1/embeddings", model=self._model, **body)
        return array("f", reply["data"][0]["embedding"])


def _gain(ranks: Sequence[int]) -> float:
    return sum(1 / log2(rank + 1) for rank in ranks if rank <= _CUT)
