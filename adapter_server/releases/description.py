"""An adapter as the admin routes and the Python API describe it."""

import re
from collections.abc import Iterable
from itertools import chain

from adapter_commons.catalog.records import Entry, Version
from adapter_commons.catalog.requests import Arrival
from adapter_commons.identity.callers import ADMIN, Caller
from adapter_server.manager import AdapterManager
from adapter_server.replies import AdapterInfo, Removal, UseInfo, VersionInfo
from adapter_server.serving.lease import OVERFLOW_REMEDY
from adapter_server.serving.visibility import Sight


async def listed_names(
    manager: AdapterManager, search: str = "", loaded: bool = False, caller: Caller = ADMIN
) -> list[str]:
    """Sorted, and with those of the watched folder that were refused."""
    await manager.follower.try_sync()
    await manager.residency.refresh_slots()
    entries = manager.registry.entries
    refused = [name for name in manager.source_errors if name not in entries and caller.sees(name)]
    names = sorted([*manager.registry.names_under(caller.prefix), *refused])
    if part := search.lower():
        names = [name for name in names if part in name.lower()]
    if loaded:
        tier, caches = Sight(manager, caller).tier, manager.residency.caches.values()
        names = manager.registry.likely_holders(names, chain.from_iterable(caches))
        names = [name for name in names if name in entries and tier(entries[name])]
    return names


def describe_hidden(
    manager: AdapterManager, entry: Entry, caller: Caller = ADMIN, sight: Sight | None = None
) -> AdapterInfo:
    info = describe(manager, entry.name, entry, caller, sight)
    info.error = (
        "it is not served, since it was unloaded or its flag or watched subfolder is gone; add or "
        "remove it, or promote one of its versions"
    )
    return info


def describe_rolled_back(
    manager: AdapterManager, entry: Entry, was_repeated: bool, caller: Caller = ADMIN
) -> AdapterInfo:
    info = describe(manager, entry.name, entry, caller)
    if was_repeated:
        info.warnings.append(
            f"it was rolled back to version {info.version} already, so nothing has changed; name a "
            "version to go further back"
        )
    return info


def describe_removal(model: str, dropped: Iterable[Version]) -> Removal:
    return Removal(name=model, dropped_versions=[version.number for version in dropped])


def describe_added(
    manager: AdapterManager, entry: Entry, arrival: Arrival, caller: Caller = ADMIN
) -> AdapterInfo:
    """It has the warnings of the version that was added, even if that one is staged."""
    info = describe(manager, entry.name, entry, caller)
    added = entry.shown if arrival.activate else entry.versions[-1]
    info.added_version, info.warnings = added.number, _warnings(manager, added)
    info.dropped_versions = [version.number for version in entry.dropped]
    return info


def describe(
    manager: AdapterManager,
    name: str,
    entry: Entry | None,
    caller: Caller = ADMIN,
    sight: Sight | None = None,
) -> AdapterInfo:
    """A listing gives the caller's `sight`, so that it is worked out only once."""
    use = UseInfo.model_validate(manager.usage.of(name), from_attributes=True)
    error = manager.source_errors.get(name)
    if entry is None:
        return AdapterInfo(name=name, use=use, error=error)
    entry, sight = manager.remakes.served(entry), sight or Sight(manager, caller)
    adapter, release = entry.shown.adapter, entry.release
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
        is_text_only=adapter.is_text_only,
        label_names=list(adapter.classes.label_names) if adapter.classes else None,
        problem_type=adapter.classes.problem_type if adapter.classes else None,
        made_from=adapter.made_from if _sees_all(caller, adapter.made_from or "") else None,
        residency=sight.tier(entry).name.lower(),
        versions=[_describe_version(manager, version, caller) for version in entry.versions],
        aliases=dict(release.aliases),
        traffic=dict(release.traffic),
        keep_loaded=release.keep_loaded,
        etag=None if entry.is_transient else entry.etag,
        is_transient=entry.is_transient,
        use=use,
        warnings=_warnings(manager, entry.shown),
        error=sight.problem(entry) or error,
    )


def _warnings(manager: AdapterManager, version: Version) -> list[str]:
    count = manager.usage.of(version.name).overflows.get(version.adapter.digest)
    requests = f"{count} request{'s' * (count != 1)}"
    overflows = [f"it overflowed in {requests} since the start; {OVERFLOW_REMEDY}"] if count else []
    return [*version.adapter.warnings, *manager.weights.warnings(version.adapter), *overflows]


def _sees_all(caller: Caller, made_from: str) -> bool:
    return all(map(caller.sees, re.findall(r"([^\s+]+)@", made_from)))


def _describe_version(manager: AdapterManager, version: Version, caller: Caller) -> VersionInfo:
    # Any other source is a place on the server, or in its buckets.
    is_visible = not caller.key or version.source in ("upload", "merge", "compose")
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
        use=manager.usage.versions.of(version),
    )
