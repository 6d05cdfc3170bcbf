"""An exact weighted sum of LoRAs."""

from collections.abc import Iterable, Iterator, Mapping

from adapter_commons.errors import AdapterError, quote_some
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from lora_bridge.factors import Factors, Term, as_lora, canonical_factors, summed
from lora_bridge.lora.towers import for_text_only, whole_in


def merge(
    weighted: Iterable[tuple[CanonicalAdapter, float]], base: BaseModel, max_bytes: int
) -> CanonicalAdapter:
    """Its rank on a module is the sum of theirs. It keeps the chat template that they agree on."""
    templates: list[Mapping[str, str]] = []
    is_text_only = False

    def terms() -> Iterator[Term]:
        nonlocal is_text_only
        for lora, weight in weighted:
            is_text_only |= lora.is_text_only
            if whole := whole_in(lora.tensors):
                raise AdapterError(
                    f"one of its parts replaces {quote_some(whole)} whole; merge plain LoRAs only"
                )
            templates.append(lora.chat_templates)
            for module, factors in canonical_factors(lora.tensors).items():
                yield module, _weighted(factors, weight, base)

    merged = as_lora(summed(terms(), max_bytes), "LORA", base)
    merged = for_text_only(merged) if is_text_only else merged
    return merged.with_chat_templates(agreed_templates(templates))


def agreed_templates(of_parts: Iterable[Mapping[str, str]]) -> Mapping[str, str]:
    """Empty if no part has chat templates of its own."""
    own = list(filter(None, of_parts))
    if any(each != own[0] for each in own):
        raise AdapterError("its parts have different chat templates; add them with the same one")
    return own[0] if own else {}


def _weighted(factors: Factors, weight: float, base: BaseModel) -> Factors:
    """The factors were finite when they were read, so only the weight can be at fault."""
    weighted = factors.times(weight)
    try:
        base.check_finite("b", weighted.b)
    except AdapterError as error:
        raise AdapterError(
            f"the weight {weight:g} makes its values too large for {base.dtype}; use a smaller one"
        ) from error
    return weighted
