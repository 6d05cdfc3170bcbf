"""A mix is a weighted sum of LoRAs that a request writes in `model`, as `0.7*tone+0.3*legal`."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from adapter_commons.errors import RequestError, quote
from adapter_commons.identity.adapter import Adapter

MAX_MERGED = 32
# Room for that many of the longest names, each with an alias and a weight.
_MAX_LENGTH = 8192
_MANTISSA = r"-?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_WEIGHT = re.compile(rf"{_MANTISSA}(?:[eE][-+]?[0-9]+)?")
# The `+` of a weight such as `1e+2` starts no new term.
_UP_TO_AN_EXPONENT = re.compile(rf"(?:[^*]*\*)?\s*+{_MANTISSA}[eE]")
_EXAMPLE = "'0.7*tone+0.3*legal'"


@dataclass(frozen=True, slots=True)
class Mix(Adapter):
    """It is merged when it is loaded, and never stored. Its digest is a hash of its terms.

    Its ranks are the highest of its LoRAs'. Their sums on each module show only in the merge.
    """

    # Stored LoRAs, and the weight of each.
    terms: tuple[tuple[Adapter, float], ...] = ()
    # No two tenants share a mix.
    tenant: str = ""

    @property
    def loras(self) -> tuple[Adapter, ...]:
        return tuple(lora for lora, _ in self.terms)


class Term(NamedTuple):
    # `name`, `name@N` or `name@alias`.
    part: str
    # None if none was written. That is 1 for a LoRA, and the only form for a soft prompt or prefix.
    weight: float | None


def is_mix(model: str) -> bool:
    """No name has this sign."""
    return "*" in model


def terms_in(mix: str) -> list[Term]:
    if len(mix) > _MAX_LENGTH:
        raise RequestError(
            f"this mix has {len(mix)} characters; write at most {MAX_MERGED} LoRAs, in at most "
            f"{_MAX_LENGTH} characters"
        )
    texts: list[str] = []
    for piece in mix.split("+"):
        if texts and piece[:1].isdigit() and _UP_TO_AN_EXPONENT.fullmatch(texts[-1]):
            texts[-1] += f"+{piece}"
        else:
            texts.append(piece)
    # One more term may be a soft prompt or a prefix.
    check_count(len(texts) - 1)
    return [_term(text.strip(), mix) for text in texts]


def check_count(loras: int) -> None:
    if loras > MAX_MERGED:
        raise RequestError(
            f"this mix has over {MAX_MERGED} LoRAs; leave some out, or store some as a merge"
        )


def written(weight: float) -> str:
    """The shortest text that is read as the same weight."""
    return repr(weight).removesuffix(".0").replace("e+", "e")


def without_weights(model: str) -> str:
    """The same for all mixes of the same parts, so that what counts by `model` stays small."""
    with suppress(RequestError):
        if is_mix(model):
            return "+".join(sorted({term.part for term in terms_in(model)}))
    return model


def _term(text: str, mix: str) -> Term:
    sides = [side.strip() for side in text.split("*")]
    if sides[2:]:
        raise RequestError(
            f"{quote(text)} has more than one `*`; put `+` between the terms of a mix, also before "
            "a negative weight, as in '0.7*tone+-0.3*legal'"
        )
    if not all(sides):
        raise RequestError(f"{quote(mix)} lacks a name or a weight; write a mix as {_EXAMPLE}")
    if not sides[1:]:
        return Term(text, None)
    weight, part = sides if _WEIGHT.fullmatch(sides[0]) else sides[::-1]
    if not _WEIGHT.fullmatch(weight):
        point = ", with a point and no comma" if "," in text else ""
        raise RequestError(
            f"{quote(text)} has no weight; write a finite decimal number{point}, as in {_EXAMPLE}"
        )
    if not math.isfinite(value := float(weight)):
        raise RequestError(f"the weight {quote(weight)} is too large; use a smaller one")
    return Term(part, value)
