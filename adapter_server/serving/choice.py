"""What a request's `model` stands for: its versions, and their weights if it is a mix."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Self

from adapter_commons.catalog.records import Version
from adapter_commons.errors import AdapterError, RequestError, quote
from adapter_commons.identity.adapter import Adapter, Kind, Selection, as_one
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.mixes import Mix, check_count, is_mix, terms_in, written
from adapter_server.catalog_copy.registry import Registry
from adapter_server.serving.merging import mergeable


@dataclass(frozen=True)
class Choice:
    versions: tuple[Version, ...] = ()
    # `Release.split` of each name whose version a split has chosen.
    splits: Mapping[str, int] = field(default_factory=dict)
    # Of the versions that are mixed. A soft prompt or a prefix beside them has none.
    weights: Mapping[Version, float] = field(default_factory=dict)

    @classmethod
    def of(cls, model: str, registry: Registry, caller: Caller, user: str | None) -> Self:
        if not is_mix(model):
            return cls(registry.resolve(model, caller, user), registry.splits_of(model))
        terms = terms_in(model)
        # A split draws once for a name, however often the mix has it.
        found = {part: registry.resolve(part, caller, user)[0] for part, _ in terms}
        weights: dict[Version, float] = {}
        prompts = []
        for part, weight in terms:
            version = found[part]
            if weight is None and _is_prompt(version.adapter):
                prompts.append(version)
            else:
                weights[version] = weights.get(version, 0.0) + (1 if weight is None else weight)
        check_count(len(weights))
        # An answer of two versions of a name says nothing of which is the better one.
        names = Counter(version.name for version in (*weights, *prompts))
        drawn = (registry.splits_of(part) for part in found if names[part] == 1)
        splits = {name: split for each in drawn for name, split in each.items()}
        return cls((*weights, *prompts), splits, weights)

    def __str__(self) -> str:
        """A `model` that asks for exactly this."""
        mixed = (f"{written(weight)}*{version}" for version, weight in self.weights.items())
        return "+".join([*mixed, *map(str, self.unmixed)])

    @property
    def unmixed(self) -> list[Version]:
        return [version for version in self.versions if version not in self.weights]

    def adapters(self, caller: Caller) -> list[Adapter]:
        """The versions that are mixed count as one, which is what their stored merge would be."""
        others = [version.adapter for version in self.unmixed]
        return [self._mixed(caller), *others] if self.weights else others

    def _mixed(self, caller: Caller) -> Adapter:
        with refusing_mix(str(self)):
            parts = mergeable(self.weights)
        terms = list(zip(parts.weights, self.weights.values(), strict=True))
        terms.sort(key=lambda term: (term[0].digest, term[1]))
        recipe = ("mix", caller.cache_owner, *(f"{w!r}*{lora.digest}" for lora, w in terms))
        digest = hashlib.sha256(" ".join(recipe).encode()).hexdigest()
        # It has whatever trait one of its LoRAs has.
        together = Selection(parts.weights).as_one(str(self))
        traits = {each.name: getattr(together, each.name) for each in fields(Adapter)}
        traits |= {"digest": digest, "parts": ()}
        return as_one([Mix(**traits, terms=tuple(terms), tenant=caller.prefix), *parts.tokenizers])


@contextmanager
def refusing_mix(mix: str | None) -> Iterator[None]:
    """What cannot be merged is the caller's mistake, and must not count against the versions."""
    try:
        yield
    except AdapterError as error:
        raise RequestError(f"the mix {quote(mix)} is refused: {error}") from error


def _is_prompt(adapter: Adapter) -> bool:
    return all(part.virtual_tokens or part.kind is Kind.TOKENIZER for part in adapter.stored)
