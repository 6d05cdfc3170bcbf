"""`adapter-server verify` for an embedder or a reranker. It sends texts, to check the framing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from adapter_commons.errors import RefusalError, quote
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_layout import MODULES_FILE
from adapter_server.client.api import Connection, Json
from adapter_server.trust.chats import QUESTIONS
from adapter_server.trust.digests import digest_problems, read_source
from adapter_server.trust.encoders import (
    BareEncoder,
    InheritingEncoder,
    Input,
    SavedEncoder,
    saved_encoder,
)

# The largest distance from the reference's vector that rounding explains, as a share of its length.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
QUANTISED_TOLERANCE = 0.3
# The reference's attention needs memory for the square of an input's length.
_MAX_TOKENS = 2048
_LONG_TEXT = " ".join(map(str, range(_MAX_TOKENS + 1)))
Encoder = BareEncoder | SavedEncoder


@dataclass(frozen=True)
class VectorReport:
    passed: bool
    dtype: str
    reference: str
    inputs: int
    # Between vectors, as a share of the reference's length. For a reranker, between logits.
    largest_difference: float
    tolerance: float
    problems: list[str]

    def __str__(self) -> str:
        return (
            f"{self.inputs} answers were compared with {self.reference}.\nLargest difference: "
            f"{self.largest_difference:.2g} (limit {self.tolerance:g} in {self.dtype})."
        )


@dataclass(frozen=True)
class Subject:
    """What is verified. `card` is its own, and `base` is the base model's."""

    server: Connection
    model: str
    card: Json
    base: Json

    @property
    def label_names(self) -> tuple[str, ...]:
        return tuple((self.card.get("classes") or {}).get("label_names", ()))

    def answers(self, inputs: Sequence[Input], prompt_name: str | None) -> torch.Tensor:
        path, key = ("/classify", "logits") if self.label_names else ("/v1/embeddings", "embedding")
        named = {"prompt_name": prompt_name} if prompt_name else {}
        return self._post(path, key, input=inputs, **named)

    def scores(self, query: str, documents: Sequence[str]) -> torch.Tensor:
        return self._post("/score", "score", queries=query, documents=documents)[:, None]

    def _post(self, path: str, key: str, **body: object) -> torch.Tensor:
        reply = self.server.call("POST", path, json={"model": self.model, **body})
        return torch.tensor([each[key] for each in reply["data"]])


@dataclass(frozen=True)
class _Case:
    what: str
    served: Callable[[], torch.Tensor]
    expected: torch.Tensor
    of_base: torch.Tensor | None = None


def is_encoder(folders: Sequence[Path], card: Json) -> bool:
    return bool(card.get("pooling")) or (folders[0] / MODULES_FILE).is_file()


def verify_encoder(
    subject: Subject,
    folders: Sequence[Path],
    options: Options,
    base_source: str,
    texts: Sequence[str],
    tolerance: float,
) -> VectorReport:
    (folder, *others), labels = folders, subject.label_names
    is_saved = (folder / MODULES_FILE).is_file()
    inherits = not is_saved and bool(Checkpoint(base_source).sentence_folder)
    # What the files leave open is as the server has it, unless it is given.
    if not (is_saved or inherits):
        served = {name: subject.card.get(name) for name in ("pooling", "normalize")}
        options = Options.model_validate(served | options.model_dump(exclude_none=True))
    if others or not (labels or subject.card.get("pooling")):
        raise _other_kind(subject)
    # This comes first, since it refuses a folder that would have the reference run its code.
    parts = {part.kind for part in read_source(folder, options, subject.base, base_source).stored}
    if (Kind.CLASSIFIER if labels else Kind.EMBEDDER) not in parts:
        raise _other_kind(subject)
    options = options.model_copy(update={"label_names": options.label_names or labels or None})
    encoder: Encoder
    if is_saved:
        encoder = saved_encoder(folder, base_source, len(labels))
    else:
        encoder = (InheritingEncoder if inherits else BareEncoder)(folder, base_source, options)
    cases = _cases(subject, encoder, texts, with_scores=not options.problem_type)
    differences, problems = _compare(cases, tolerance, is_relative=not labels)
    digests = subject.card.get("digests", [])
    problems += digest_problems(digests, folders, options, subject.base, base_source)
    found = (len(differences), max(differences, default=0.0), tolerance, problems)
    return VectorReport(not problems, subject.base["dtype"], encoder.name, *found)


def _other_kind(subject: Subject) -> RefusalError:
    return RefusalError(
        f"{quote(subject.model)} is not the kind of adapter that the source holds; give the one "
        "source that it was added from"
    )


def _cases(
    subject: Subject, encoder: Encoder, texts: Sequence[str], *, with_scores: bool
) -> list[_Case]:
    def case(what: str, inputs: Sequence[Input], prompt_name: str | None = None) -> _Case:
        served = partial(subject.answers, inputs, prompt_name)
        return _Case(what, served, encoder.answers(inputs, prompt_name))

    labels, query = len(subject.label_names), QUESTIONS[0]
    *inputs, long = [(query, text) if labels else text for text in (*texts, _LONG_TEXT)]
    plain = case("the texts", inputs)
    others = [case(f"the prompt {quote(name)}", inputs, name) for name in encoder.prompt_names]
    if encoder.length(long) <= min(_MAX_TOKENS, subject.card["max_model_len"] - 1):
        others.append(case("a text that is cut", [long]))
    if labels == 1 and with_scores and isinstance(encoder, SavedEncoder):
        served = partial(subject.scores, query, texts)
        others.append(_Case("the scores", served, encoder.scores(inputs)))
    if not labels:
        encoder.drop_adapter()
        plain = replace(plain, of_base=encoder.answers(inputs))
    return [plain, *others]


def _compare(
    cases: Sequence[_Case], tolerance: float, *, is_relative: bool
) -> tuple[list[float], list[str]]:
    """The difference for each input, and the problems."""

    def difference(served: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        if is_relative:
            return torch.as_tensor((served - expected).norm(dim=1) / expected.norm(dim=1))
        return (served - expected).abs().amax(1)

    differences, differing, problems = [], [], []
    for case in cases:
        try:
            served = case.served()
        except RefusalError as error:
            problems.append(f"the server refuses {case.what} ({error})")
            continue
        if (widths := (served.shape[1], case.expected.shape[1]))[0] != widths[1]:
            return [], ["the server gives {} values, and the source {}".format(*widths)]
        differences += (found := difference(served, case.expected)).tolist()
        if not found.max() <= tolerance:
            differing.append(case.what)
        elif case.of_base is not None and not found.sum() < difference(served, case.of_base).sum():
            problems.append(
                "the vectors are as close to the base model's; if the adapter changes little on "
                "these texts, give others with --prompt"
            )
    if differing:
        where = ", and for ".join(differing)
        problems.insert(0, f"the difference is more than rounding explains for {where}")
    return differences, problems
