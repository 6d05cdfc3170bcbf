"""What an adapter's files leave open, and whoever adds it decides."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints

from adapter_commons.errors import AdapterError
from adapter_commons.identity.classes import ProblemType
from adapter_commons.identity.encoding import PoolingMode

MAX_LABELS = 1024
_OWNERS = {
    "task": "multitask prompts take a task",
    "scale": "soft prompts take a scale",
    "label_names": "classifiers take label_names",
    "problem_type": "classifiers take a problem_type",
    "value_head": "adapters with a value_head.safetensors take value_head",
    "pooling": "embedders take a pooling",
    "normalize": "embedders, which need a pooling, take normalize",
}
# A fingerprint leaves these out unless they are set, as it did before they existed.
_LATER = ("label_names", "problem_type", "value_head", "pooling", "normalize")


def _listed(given: object) -> object:
    """A flag or a form has them as one text: a JSON list, or names with commas between them."""
    if not isinstance(given, str):
        return given
    return json.loads(given) if given.lstrip().startswith("[") else given.split(",")


def _mode(given: object) -> object:
    """vLLM calls the modes LAST and MEAN."""
    if not isinstance(given, str):
        return given
    return PoolingMode.LAST if given.lower() == "last" else given.lower()


_Mode = Annotated[PoolingMode, BeforeValidator(_mode)]
_Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=128)]
_Labels = Annotated[tuple[_Label, ...], Field(max_length=MAX_LABELS), BeforeValidator(_listed)]


class Options(BaseModel, frozen=True):
    task: int | None = Field(
        default=None, ge=0, description="The task of a multitask prompt, counted from 0."
    )
    scale: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="Multiplies a soft prompt's rows."
    )
    label_names: _Labels | None = Field(
        default=None, description="A classifier's labels, in the order of its outputs."
    )
    problem_type: ProblemType | None = Field(
        default=None, description="How a classifier's logits become its `probs`."
    )
    value_head: Literal["reward", "ignore"] | None = Field(
        default=None, description="Whether a saved value head gives rewards, or is left out."
    )
    pooling: _Mode | None = Field(
        default=None, description="Makes an embedder of a folder that does not say how it pools."
    )
    normalize: bool | None = Field(
        default=None, description="Whether such an embedder's vectors have length 1. Default: true."
    )

    def allow_only(self, *names: str) -> None:
        """An option that would have no effect is a mistake about what the adapter is."""
        for name, owners in _OWNERS.items():
            if name not in names and getattr(self, name) is not None:
                raise AdapterError(f"only {owners}; leave it out")

    def as_text(self) -> str:
        """For the fingerprints in a catalog, so it must stay the same in later releases."""
        unset = {name for name in _LATER if getattr(self, name) is None}
        return "" if self == NO_OPTIONS else self.model_dump_json(exclude=unset)


class WithOptions(Options, frozen=True):
    """The base of a body or an entry that has the options among its other fields."""

    @property
    def options(self) -> Options:
        return Options.model_validate(self.model_dump(include=set(Options.model_fields)))


NO_OPTIONS = Options()
