"""Adapters and slots as the admin routes and the Python API describe them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from adapter_commons.catalog.records import Entry, Version
from adapter_commons.catalog.requests import Arrival
from adapter_commons.identity.adapter import versions_in
from adapter_commons.identity.callers import ADMIN, Caller
from adapter_server.catalog_copy.follower import Follower
from adapter_server.releases.figures import FleetFigures
from adapter_server.releases.reconversions import Reconversions
from adapter_server.replies import AdapterInfo, Removal, SlotList, UseInfo, VersionInfo
from adapter_server.serving.checker import Checker
from adapter_server.serving.lease import OVERFLOW_REMEDY
from adapter_server.serving.residency import Residency
from adapter_server.serving.stats import Stats
from adapter_server.serving.visibility import VisibleResidency

_HIDDEN = (
    "it is not served, since it was unloaded or its flag or watched subfolder is gone; add or "
    "remove it, or promote one of its versions"
)


@dataclass(frozen=True)
class Descriptions:
    follower: Follower
    residency: Residency
    checker: Checker
    stats: Stats
    reconversions: Reconversions
    figures: FleetFigures
    # Why a name in the watched folder is not served as it stands there.
    source_errors: dict[str, str] = field(default_factory=dict)

    async def names(
        self, search: str = "", loaded: bool = False, caller: Caller = ADMIN
    ) -> list[str]:
        """Sorted, and with those of the watched folder that were refused."""
        await self.follower.try_sync()
        await self.residency.refresh_slots()
        registry, entries = self.follower.registry, self.follower.registry.entries
        refused = [name for name in self.source_errors if name not in entries and caller.sees(name)]
        names = sorted([*registry.names_under(caller.prefix), *refused])
        if part := search.lower():
            names = [name for name in names if part in name.lower()]
        if loaded:
            tier, caches = VisibleResidency(self.residency, caller).tier, self.residency.caches
            names = registry.likely_holders(names, chain.from_iterable(caches.values()))
            names = [name for name in names if name in entries and tier(entries[name])]
        return names

    async def named(self, name: str, caller: Caller) -> AdapterInfo:
        await self.follower.try_sync()
        await self.residency.refresh_slots()
        if name not in self.follower.registry.entries:
            self.follower.check_is_current()
        if name in self.source_errors:
            return self.listed([name], caller)[0]
        return await self.with_figures(self.follower.registry.entry(name, caller), caller)

    async def with_figures(self, entry: Entry, caller: Caller) -> AdapterInfo:
        info = self.of(entry, caller)
        await self.figures.add_to(info, entry, caller)
        return info

    def listed(self, names: Iterable[str], caller: Caller = ADMIN) -> list[AdapterInfo]:
        entries, visible = self.follower.registry.entries, VisibleResidency(self.residency, caller)
        return [self._describe(name, entries.get(name), caller, visible) for name in names]

    def hidden(self, entries: Iterable[Entry], caller: Caller) -> list[AdapterInfo]:
        visible = VisibleResidency(self.residency, caller)
        found = (self._describe(entry.name, entry, caller, visible) for entry in entries)
        return [info.model_copy(update={"error": _HIDDEN}) for info in found]

    def of(self, entry: Entry, caller: Caller = ADMIN) -> AdapterInfo:
        return self._describe(entry.name, entry, caller, VisibleResidency(self.residency, caller))

    def added(self, entry: Entry, arrival: Arrival, caller: Caller = ADMIN) -> AdapterInfo:
        """It has the warnings of the version that was added, even if that one is staged."""
        info = self.of(entry, caller)
        added = entry.shown if arrival.activate else entry.versions[-1]
        info.added_version, info.warnings = added.number, self._warnings(added)
        info.dropped_versions = [version.number for version in entry.dropped]
        return info

    def rolled_back(self, entry: Entry, was_repeated: bool, caller: Caller = ADMIN) -> AdapterInfo:
        info = self.of(entry, caller)
        if was_repeated:
            info.warnings.append(
                f"it was rolled back to version {info.version} already, so nothing has changed; "
                "name a version to go further back"
            )
        return info

    async def slots(self, caller: Caller) -> SlotList:
        """Only a request or a preload fills a slot, so the rest of the catalog need not be read."""
        await self.residency.refresh_slots()
        used = filter(caller.sees, sorted({*self.stats.names, *self.residency.demand.preloaded}))
        entries = list(filter(None, map(self.follower.registry.entries.get, used)))
        kinds = VisibleResidency(self.residency, caller).slots(entries)
        return SlotList(base_model=self.checker.base.served_names[0], data=kinds)

    def _describe(
        self, name: str, entry: Entry | None, caller: Caller, visible: VisibleResidency
    ) -> AdapterInfo:
        use = UseInfo.model_validate(self.stats.of(name), from_attributes=True)
        error = self.source_errors.get(name)
        if entry is None:
            return AdapterInfo(name=name, use=use, error=error)
        entry = self.reconversions.served(entry)
        adapter, release = entry.shown.adapter, entry.release
        takes_no_tower = bool(self.checker.base.why_no_tower)
        return AdapterInfo(
            name=name,
            version=entry.current.number if entry.current else None,
            kind=adapter.kind,
            peft_type=adapter.peft_type,
            digest=adapter.digest,
            size_bytes=adapter.size_bytes,
            rank=adapter.rank or None,
            virtual_tokens=adapter.virtual_tokens or None,
            has_chat_template=adapter.has_chat_template,
            has_tokenizer=adapter.has_tokenizer,
            vocabulary=adapter.vocabulary or None,
            is_scaled=adapter.is_scaled,
            has_tower=adapter.has_tower,
            is_text_only=adapter.is_text_only or (adapter.has_tower and takes_no_tower),
            invocation_tokens=list(adapter.invocation) or None,
            label_names=list(adapter.classes.label_names) if adapter.classes else None,
            problem_type=adapter.classes.problem_type if adapter.classes else None,
            pooling=adapter.pooling.mode if adapter.pooling else None,
            dimensions=adapter.pooling.dimensions if adapter.pooling else None,
            prompt_names=adapter.framing.prompt_names if adapter.framing else None,
            made_from=adapter.made_from if _sees_all(caller, adapter.made_from or "") else None,
            residency=visible.tier(entry).name.lower(),
            versions=[self._describe_version(version, caller) for version in entry.versions],
            aliases=dict(release.aliases),
            traffic=dict(release.traffic),
            keep_loaded=release.keep_loaded,
            shared=release.shared,
            rollout=release.rollout,
            etag=None if entry.is_transient else entry.etag,
            is_transient=entry.is_transient,
            use=use,
            warnings=self._warnings(entry.shown),
            error=self._problem(entry.shown, caller) or error,
        )

    def _problem(self, version: Version, caller: Caller) -> str | None:
        """A tenant hears of a failed load only once a request for its own version has failed."""
        if caller.prefix and not self.stats.versions.of(version).errors:
            return self.checker.misfit(version.adapter)
        return self.residency.verifier.problem(version.adapter)

    def _warnings(self, version: Version) -> list[str]:
        warnings = [*version.adapter.warnings, *self.checker.weights.warnings(version.adapter)]
        if count := self.stats.of(version.name).overflows.get(version.adapter.digest):
            requests = f"{count} request{'s' * (count != 1)}"
            warnings.append(f"it overflowed in {requests} since the start; {OVERFLOW_REMEDY}")
        return warnings

    def _describe_version(self, version: Version, caller: Caller) -> VersionInfo:
        # Any other source is a place on the server, or in its buckets.
        is_visible = not caller.key or version.source in ("upload", "merge", "compose")
        compared = version.comparison
        return VersionInfo(
            version=version.number,
            kind=version.adapter.kind,
            digest=version.adapter.digest,
            size_bytes=version.adapter.size_bytes,
            origin=version.origin,
            created_at=version.created_at,
            staged=version.is_staged,
            labels=dict(version.labels),
            source=version.source if is_visible else None,
            added_by=version.added_by,
            use=self.stats.versions.of(version),
            warnings=self._warnings(version),
            error=self._problem(version, caller),
            comparison=compared if compared and self._sees(caller, compared.against) else None,
        )

    def _sees(self, caller: Caller, model: str) -> bool:
        return model in self.checker.base.served_names or all(map(caller.sees, model.split("+")))


def describe_removal(model: str, dropped: Iterable[Version]) -> Removal:
    return Removal(name=model, dropped_versions=[version.number for version in dropped])


def _sees_all(caller: Caller, made_from: str) -> bool:
    return all(map(caller.sees, versions_in(made_from)))
