"""What is asked of a classifier, and what it answers."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

from adapter_commons.identity.classes import Classes, ProblemType

_Texts = Annotated[list[str], Field(fail_fast=True)]
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]


class Message(BaseModel, extra="allow"):
    role: str
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, given: object) -> object:
        """Text parts get a line each, as in vLLM."""
        parts = given if isinstance(given, list) else [None]
        texts = [p.get("text") if isinstance(p, dict) else None for p in parts]
        return "\n".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else given


_Chat = Annotated[list[Message], Field(min_length=1, fail_fast=True)]


class ClassifyQuery(BaseModel, extra="forbid"):
    """The fields are vLLM's."""

    input: str | _Texts | _Ids | Annotated[list[_Ids], Field(fail_fast=True)] | None = Field(
        default=None, description="A text or its token ids, or a list of either."
    )
    messages: _Chat | Annotated[list[_Chat], Field(fail_fast=True)] | None = Field(
        default=None, description="Instead, a chat or a list of chats, as a reward model reads."
    )
    use_activation: bool | None = Field(default=None, description="If false, `probs` are logits.")
    truncate_prompt_tokens: int | None = Field(
        default=None, ge=-1, description="Keep this many tokens, or with -1 as many as fit."
    )
    truncation_side: Literal["left", "right"] | None = Field(
        default=None, description="The end that is cut off. Default: right."
    )
    add_special_tokens: bool | None = Field(default=None, description="Default: only to `input`.")
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    priority: int = Field(default=0, gt=-(2**63), lt=2**63)
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.input is None) == (self.messages is None) or not (self.input or self.messages):
            raise ValueError("give either input or messages, and not an empty one")
        if {"chat_template", "tokenize"} & (self.chat_template_kwargs or {}).keys():
            raise ValueError("chat_template_kwargs takes only the template's own variables")
        return self

    @property
    def prompts(self) -> list[Any]:
        """Each is a text, a list of token ids, or a list of messages."""
        given: Any = self.input or self.messages
        return [given] if isinstance(given, str) or isinstance(given[0], int | Message) else given


class Classification(BaseModel):
    index: int
    label: str = Field(description="The one with the highest logit.")
    probs: list[float]
    num_classes: int
    logits: list[float]

    @classmethod
    def of(
        cls, index: int, logits: Sequence[float], classes: Classes, *, activates: bool
    ) -> "Classification":
        """A single logit of no stated type goes through a sigmoid, as in vLLM and Transformers."""
        values = probs = torch.tensor(logits, dtype=torch.float64)
        if activates and classes.problem_type is not ProblemType.REGRESSION:
            is_each = classes.problem_type is ProblemType.MULTI_LABEL or len(logits) == 1
            probs = values.sigmoid() if is_each else values.softmax(0)
        return cls(
            index=index,
            label=classes.label_names[int(values.argmax())],
            probs=probs.tolist(),
            num_classes=len(logits),
            logits=list(logits),
        )
