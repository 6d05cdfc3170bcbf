"""Makes a new adapter from stored ones. Later changes to their names do not reach it."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from adapter_commons.catalog.records import Entry, Version
from adapter_commons.errors import AdapterError, naming_adapter
from adapter_commons.identity.adapter import Selection
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.store.files import Store
from adapter_server.catalog_copy.follower import Follower
from adapter_server.releases.changes import PLAINLY, Adding, Changes
from adapter_server.serving.checker import Checker
from adapter_server.serving.merging import mergeable, merged
from adapter_server.serving.verifier import Verifier
from adapter_server.tenants.quotas import Quotas


@dataclass(frozen=True)
class Combiner:
    changes: Changes
    follower: Follower
    quotas: Quotas
    store: Store
    checker: Checker
    verifier: Verifier

    async def merge(
        self, name: str, weights: Mapping[str, float], adding: Adding = PLAINLY
    ) -> Entry:
        async with self._parts(name, weights, adding.caller) as versions:
            parts = mergeable(versions)
            terms = list(zip(versions, weights.values(), strict=True))

            def add_up() -> CanonicalAdapter:
                loras = zip(parts.weights, weights.values(), strict=True)
                return replace(
                    merged(loras, self.store, self.checker),
                    made_from=" + ".join(f"{weight:g} * {version}" for version, weight in terms),
                    warnings=tuple(dict.fromkeys(w for v in versions for w in v.adapter.warnings)),
                )

            is_derived = any(
                self.checker.weights.is_derived(version.adapter) for version in versions
            )
            stored, adding = parts.tokenizers, self._sealed(adding, versions)
            return await self.changes.add_made(name, add_up, stored, adding, is_derived=is_derived)

    async def compose(self, name: str, parts: Sequence[str], adding: Adding = PLAINLY) -> Entry:
        async with self._parts(name, parts, adding.caller) as versions:
            selection = Selection.of(version.adapter for version in versions)
            if not (selection and selection.weights and selection.prompt and selection.generates):
                raise AdapterError(
                    "its parts are no pair; compose one LoRA and one soft prompt or prefix"
                )
            selection.check_one_tokenizer()
            selection.check_pair()
            await self.verifier.templates.of(selection)
            pair = selection.as_one("+".join(map(str, versions)))
            return await self.changes.add_stored(name, pair, self._sealed(adding, versions))

    def _sealed(self, adding: Adding, parts: Iterable[Version]) -> Adding:
        return replace(adding, is_sealed=any(map(self.follower.registry.is_sealed, parts)))

    @asynccontextmanager
    async def _parts(
        self, name: str, parts: Iterable[str], caller: Caller
    ) -> AsyncIterator[list[Version]]:
        """The parts' versions, whole and kept from collection."""
        self.changes.check_name(name)
        await self.follower.sync()
        versions = [self.follower.registry.weights(part, caller) for part in parts]
        for version in versions:
            self.follower.registry.entry(version.name).check_is_stored()
        size = sum(version.adapter.size_bytes for version in versions)
        with naming_adapter(name), self.quotas.reserved(caller, name, size), ExitStack() as stack:
            for version in versions:
                for adapter in version.adapter.stored:
                    stack.enter_context(self.store.hold(adapter.digest))
                await self.verifier.check_servable(version.adapter)
            yield versions
