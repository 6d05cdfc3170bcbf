"""What is asked for, what the workers are told, and what comes back."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, WithJsonSchema

_Index = Annotated[int, Field(strict=True, ge=0)]
_MAX_LISTED = 1024


class Output(StrEnum):
    HIDDEN_STATES = "hidden_states"
    ATTENTION_OUTPUT = "attention_output"
    ATTENTION_WEIGHTS = "attention_weights"


class Query(BaseModel, extra="forbid"):
    prompt: str | list[_Index] = Field(description="Text, or token ids.")
    layers: list[_Index] = Field(min_length=1, max_length=_MAX_LISTED, description="From 0.")
    outputs: list[Annotated[Output, WithJsonSchema({"enum": list(Output)})]] = Field(
        default=[Output.HIDDEN_STATES], min_length=1, max_length=_MAX_LISTED
    )


@dataclass(frozen=True)
class Job:
    """A checked query, with the stamps of its loaded adapters. It travels as a dict."""

    token_ids: list[int]
    layers: list[int]
    outputs: list[str]
    virtual_tokens: int
    stamps: dict[str, list[Any]]
    # The name, id and path of a `LoRARequest`.
    lora: tuple[str, int, str] | None


@dataclass(frozen=True)
class Activations:
    token_ids: list[int]
    # layer -> output -> float32 tensor
    layers: dict[int, dict[str, torch.Tensor]]


def tensor_key(layer: int, output: str) -> str:
    return f"{layer}.{output}"
