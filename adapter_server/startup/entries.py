"""An adapter's entry in --lora-modules or --prompt-adapters."""

import json
from argparse import ArgumentTypeError
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated

from pydantic import StringConstraints, ValidationError

from adapter_commons.errors import first_complaint, quote
from adapter_commons.identity.options import NO_OPTIONS, Options, WithOptions

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_IN_SOURCE = "put it into `path`, as in org/repo/subfolder@revision"
_IN_A_RELEASE = "stage and split with `adapter-server add --stage` and `adapter-server split`"
_REMEDIES = {
    **dict.fromkeys(("subfolder", "revision"), _IN_SOURCE),
    **dict.fromkeys(("activate", "stage", "traffic"), _IN_A_RELEASE),
}


@dataclass(frozen=True)
class NamedSource:
    name: str
    source: str
    options: Options = NO_OPTIONS


class _Entry(WithOptions, frozen=True, coerce_numbers_to_str=True):
    name: _Text
    path: _Text
    # vLLM's and KServe's. The server has one base model, and reads the layout from the weights.
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


def named_source(text: str) -> NamedSource:
    """`NAME=SOURCE`, or the JSON form of vLLM's --lora-modules, which may add options."""
    if not text.lstrip().startswith("{"):
        name, _, source = map(str.strip, text.partition("="))
        if not name or not source:
            raise ArgumentTypeError(f"{quote(text)} is not of the form NAME=SOURCE")
        return NamedSource(name, source)
    try:
        fields = json.loads(text)
        for key in sorted(fields.keys() - _Entry.model_fields.keys()):
            raise ArgumentTypeError(f"{quote(key)} is no key of an adapter's entry; {_remedy(key)}")
        entry = _Entry.model_validate(fields)
    except ValidationError as error:
        raise ArgumentTypeError(f"{quote(text)}: {first_complaint(error)}") from error
    except ValueError as error:
        raise ArgumentTypeError(f"{quote(text)} is not valid JSON ({error})") from error
    return NamedSource(entry.name, entry.path, entry.options)


def _remedy(key: str) -> str:
    near = get_close_matches(key, _Entry.model_fields, n=1)
    keys = ", ".join(["name", "path", *Options.model_fields])
    return _REMEDIES.get(key) or (f"did you mean {near[0]!r}?" if near else f"it takes {keys}")
