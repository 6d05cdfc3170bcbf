"""How embedders and rerankers turn texts into tokens, and hidden states into a vector."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal


@dataclass(frozen=True, slots=True)
class Framing:
    """The defaults give the tokenizer's own tokens for the whole text."""

    # Pairs of a name and its text.
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt_name: str | None = None
    # A longer input is cut to this length.
    max_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    # The form of a message's content, if inputs go through the chat template.
    messages: Literal["flat", "structured"] | None = None
    # The template's variables, as a JSON object.
    variables: str = "{}"
    # Whether an input that was cut gets back the tokens that the template ends with.
    keeps_ending: bool = True

    @property
    def prompt_names(self) -> list[str]:
        return [name for name, _ in self.prompts]


class PoolingMode(StrEnum):
    """Named as in sentence-transformers."""

    LAST = "lasttoken"
    MEAN = "mean"


@dataclass(frozen=True, slots=True)
class Stage:
    """A step after the pooling. The tensors of a dense one are named after its place."""

    type: Literal["Dense", "Normalize"]
    # The name of a class in `torch.nn`.
    activation: str = "Identity"
    has_residual: bool = False


NORMALIZE = Stage("Normalize")
# How two vectors give a score.
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]


@dataclass(frozen=True, slots=True)
class Pooling:
    mode: PoolingMode
    # Of the finished vector. It is cut to this length if the stages give a longer one.
    dimensions: int
    includes_prompt: bool = True
    stages: tuple[Stage, ...] = ()
    similarity: Similarity = "cosine"

    @property
    def normalizes(self) -> bool:
        return self.stages[-1:] == (NORMALIZE,)

    @property
    def has_weights(self) -> bool:
        return any(stage != NORMALIZE for stage in self.stages)
