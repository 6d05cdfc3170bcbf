"""The fields that all such queries share. They are vLLM's, but for `prompt_name`."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

ItemT = TypeVar("ItemT")
Many = Annotated[list[ItemT], Field(fail_fast=True)]
Pair = tuple[str, str]


class _Function(BaseModel, extra="allow"):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, given: object) -> object:
        """vLLM would drop arguments that are no JSON object, and a guard would not see them."""
        return json.loads(given or "{}") if isinstance(given, str) else given


class _ToolCall(BaseModel, extra="allow"):
    type: Literal["function"] = "function"
    function: _Function


class Message(BaseModel, extra="allow"):
    role: str
    content: str | None = None
    tool_calls: Many[_ToolCall] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, given: object) -> object:
        """Text parts get a line each, as in vLLM."""
        parts = given if isinstance(given, list) else [None]
        texts = [p.get("text") if isinstance(p, dict) else None for p in parts]
        return "\n".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else given

    @model_validator(mode="after")
    def _check_says_something(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")
        return self

    def as_sent(self) -> dict[str, Any]:
        return self.model_dump(exclude=None if self.tool_calls else {"tool_calls"})

    def with_other_calls(self) -> Self:
        other = self.model_copy(deep=True)
        for call in other.tool_calls or ():
            call.function.name += "_other"
        return other


Chat = Annotated[list[Message], Field(min_length=1, fail_fast=True)]
# One thing to read.
Input = str | Pair | list[int] | list[Message]


class Reading(BaseModel, extra="forbid"):
    prompt_name: str | None = Field(
        default=None, description="One of the prompts that sentence-transformers saved."
    )
    instruction: str | None = Field(default=None, description="Instead, a prompt's own text.")
    truncate_prompt_tokens: int | None = Field(
        default=None, ge=-1, description="Keep this many tokens, or with -1 as many as fit."
    )
    truncation_side: Literal["left", "right"] | None = Field(
        default=None, description="The end that is cut off. Default: the saved one, or right."
    )
    add_special_tokens: bool | None = Field(
        default=None, description="Default: only where no chat template is applied."
    )
    priority: int = Field(default=0, gt=-(2**63), lt=2**63)
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Some clients send every field that they know, as null."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        if self.prompt_name is not None and self.instruction is not None:
            raise ValueError("give either prompt_name or instruction")
        if {"chat_template", "tokenize"} & (self.chat_template_kwargs or {}).keys():
            raise ValueError("chat_template_kwargs takes only the template's own variables")
        return self

    @property
    def chat_variables(self) -> dict[str, Any]:
        return self.chat_template_kwargs or {}


class InputsQuery(Reading):
    input: str | Many[str] | Many[StrictInt] | Many[Many[StrictInt]] | Many[Pair] | None = Field(
        default=None,
        description="A text or its token ids, a list of either, or a list of pairs of texts.",
    )
    messages: Chat | Many[Chat] | None = Field(
        default=None, description="Instead, a chat or a list of chats, as a reward model reads."
    )
    tools: Many[dict[str, Any]] | None = Field(default=None, description="Those of the chats.")
    add_generation_prompt: bool = False
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.input is None) == (self.messages is None) or not (self.input or self.messages):
            raise ValueError("give either input or messages, and not an empty one")
        if self.tools and not self.messages:
            raise ValueError("tools go with messages")
        return self

    @property
    def inputs(self) -> list[Input]:
        given: Any = self.input or self.messages
        return [given] if isinstance(given, str) or isinstance(given[0], int | Message) else given

    @property
    def chat_variables(self) -> dict[str, Any]:
        fields = self.model_fields_set & {
            "tools",
            "add_generation_prompt",
            "continue_final_message",
        }
        return {name: getattr(self, name) for name in fields} | super().chat_variables
