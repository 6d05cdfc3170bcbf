"""Runs each example through each model on a live server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote as url_quote

from adapter_commons.errors import RefusalError, RequestError, quote
from adapter_server.client.api import Connection, Json
from adapter_server.client.sending import Sender
from adapter_server.compare import ranking
from adapter_server.compare.classifying import Classifier
from adapter_server.compare.examples import Answered, Example, Labelled, Preferred, Ranked
from adapter_server.compare.language import LanguageModel
from adapter_server.compare.measures import Observation, Settings
from adapter_server.terminal import progress_bar

_Observers = dict[type, Callable[[Any], Observation]]
_NEEDS = {
    Answered: "a text or a chat, which is for a model that generates",
    Preferred: "`chosen` and `rejected`, which are for a model that generates or gives rewards",
    Labelled: "a `label`, which is for a classifier",
    Ranked: "a query, which is for an embedder or a reranker",
}


@dataclass(frozen=True)
class Subject:
    # As the user wrote it.
    model: str
    card: Json

    @classmethod
    def of(cls, server: Connection, model: str) -> "Subject":
        if not model.strip("./"):
            raise RequestError(f"{quote(model)} names no model")
        return cls(model, server.call("GET", f"/v1/models/{url_quote(model, safe='')}"))

    @property
    def versions(self) -> str:
        """They stay the same whatever happens to the name, and no split chooses among them."""
        return str(self.card.get("versions") or self.model)


def fitted(settings: Settings, subjects: Sequence[Subject]) -> Settings:
    """All models score the same tokens, and a request needs room for one more."""
    room = min(subject.card["max_model_len"] for subject in subjects) - 1
    return replace(settings, max_length=min(settings.max_length or room, room))


def observe(
    sender: Sender, subjects: Sequence[Subject], rows: Mapping[int, Example], settings: Settings
) -> list[dict[int, Observation]]:
    """One model after the other, so that they do not take turns at a slot."""
    rows = _for_ranking(rows, subjects, settings)
    observers = [_observers(sender, subject, settings) for subject in subjects]
    for subject, own in zip(subjects, observers, strict=True):
        for line in (line for line, row in rows.items() if type(row) not in own):
            needs = _NEEDS[type(rows[line])]
            raise RequestError(f"{quote(subject.model)} cannot take line {line}, which has {needs}")
    found = []
    with progress_bar() as bar:
        for subject, own in zip(subjects, observers, strict=True):
            task, seen = bar.add_task(subject.versions, total=len(rows)), {}
            for (line, _), observation in sender.each(partial(_observed, own), rows.items()):
                seen[line] = observation
                bar.advance(task)
            found.append(dict(sorted(seen.items())))
    return found


def _observers(sender: Sender, subject: Subject, settings: Settings) -> _Observers:
    parts, card = (sender, subject.versions, subject.card), subject.card
    ranks: _Observers = {Ranked: ranking.Ranker(*parts).ranked}
    if card.get("pooling"):
        return ranks
    if classes := card.get("classes"):
        classifier = Classifier(*parts)
        scores = {Preferred: classifier.preferred, **ranks}
        return {Labelled: classifier.labelled, **({} if classes["label_names"][1:] else scores)}
    model = LanguageModel(*parts, settings)
    # A base model may be an embedder too, and only a request tells.
    return {
        Answered: model.answered,
        Preferred: model.preferred,
        **({} if card.get("parent") else ranks),
    }


def _for_ranking(
    rows: Mapping[int, Example], subjects: Sequence[Subject], settings: Settings
) -> dict[int, Example]:
    ranked = {line: row for line, row in rows.items() if isinstance(row, Ranked)}
    for line, row in rows.items() if any(each.card.get("pooling") for each in subjects) else ():
        if isinstance(row, Preferred) and isinstance(query := row.prompt, str):
            chosen, rejected = (str(text)[len(query) :] for text in (row.chosen, row.rejected))
            ranked[line] = Ranked(query, [chosen], [rejected])
    has_reranker = any(subject.card.get("classes") for subject in subjects)
    usual = ranking.CANDIDATES_OF_RERANKERS if has_reranker else ranking.CANDIDATES_OF_EMBEDDERS
    return {**rows, **ranking.with_candidates(ranked, settings.candidates or usual)}


def _observed(observers: _Observers, numbered: tuple[int, Example]) -> Observation:
    """Any other refusal is not about the row, and ends the comparison."""
    try:
        return observers[type(numbered[1])](numbered[1])
    except RefusalError as error:
        if error.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            raise
        return Observation(refusal=str(error))
