"""An exact weighted sum of LoRAs."""

from collections.abc import Iterable, Iterator, Mapping

from adapter_commons.errors import AdapterError
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from lora_bridge.factors import Term, as_lora, canonical_factors, summed
from lora_bridge.lora.towers import for_text_only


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
            if lora.chat_templates and lora.chat_templates not in templates:
                templates.append(lora.chat_templates)
            for module, factors in canonical_factors(lora.tensors).items():
                yield module, factors.times(weight)

    merged = as_lora(summed(terms(), max_bytes), "LORA", base)
    if len(templates) > 1:
        raise AdapterError("its parts have different chat templates; add them with the same one")
    merged = for_text_only(merged) if is_text_only else merged
    return merged.with_chat_templates(templates[0] if templates else {})
