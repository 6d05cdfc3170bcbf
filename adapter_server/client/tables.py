"""Shows adapters to a person."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from rich.filesize import decimal

from adapter_commons.errors import quote
from adapter_commons.identity.adapter import describe_size
from adapter_server.client.evidence_tables import (
    rollout_state,
    scores,
    show_comparison,
    show_figures,
)
from adapter_server.replies import AdapterInfo, Removal, ReplicaInfo, VersionInfo
from adapter_server.terminal import console, new_table, say, show_notes


def show_list(adapters: Sequence[AdapterInfo]) -> None:
    if not adapters:
        console.print("No adapters. Add one with: adapter-server add NAME SOURCE")
        return
    table = new_table("name", "version", "kind", "size", "residency", "requests")
    for adapter in adapters:
        if not adapter.versions:
            table.add_row(repr(adapter.name)[1:-1], "", "refused")
            continue
        table.add_row(
            adapter.name,
            _split(adapter) or _current(adapter),
            _kind(adapter),
            decimal(adapter.size_bytes or 0),
            adapter.residency,
            str(adapter.use.requests),
        )
    console.print(table)
    for adapter in adapters:
        _show_notes(adapter)


def show_adapter(adapter: AdapterInfo) -> None:
    if adapter.versions:
        use, kept = adapter.use, ", kept loaded" * adapter.keep_loaded
        console.print(
            f"{_summary(adapter)}\nresidency: {adapter.residency}{kept}; requests: "
            f"{use.requests}, {use.active} active; etag: {adapter.etag}"
        )
        if use.accepted_draft_share is not None:
            console.print(f"accepted drafts: {use.accepted_draft_share:.0%}")
        table = new_table("version", "kind", "size", "digest", "origin", "added")
        for version in adapter.versions:
            state = " (current)" if version.version == adapter.version else ""
            table.add_row(
                f"{version.version}{' (staged)' if version.staged else state}",
                version.kind.label,
                decimal(version.size_bytes),
                version.digest[:8],
                version.origin,
                moment(version.created_at),
            )
        console.print(table)
        for version in adapter.versions:
            say(f"@{version.version}: {_facts(adapter, version)}")
        _show_evidence(adapter)
    _show_notes(adapter)
    for version in adapter.versions:
        # The name's own notes are those of its current version, or else of its newest.
        if version.version != (adapter.version or adapter.versions[-1].version):
            show_notes(f"{adapter.name}@{version.version}", version.warnings, version.error)


def _show_evidence(adapter: AdapterInfo) -> None:
    for version in adapter.versions:
        if version.comparison and (version.staged or version is adapter.versions[-1]):
            console.print()
            show_comparison(f"{adapter.name}@{version.version}", version.comparison)
    show_figures(adapter)
    if adapter.rollout:
        say(rollout_state(adapter))


def show_current(adapter: AdapterInfo) -> None:
    if adapter.added_version not in (None, adapter.version):
        say(f"Staged {adapter.name}@{adapter.added_version}")
    else:
        say(f"Serving {_summary(adapter)}")
    if adapter.dropped_versions:
        dropped = _versions(adapter.name, adapter.dropped_versions)
        say(f"Dropped {dropped}, beyond --keep-versions")
    _show_notes(adapter)


def show_removal(removal: Removal) -> None:
    dropped = _versions(removal.name.partition("@")[0], removal.dropped_versions)
    which = f" ({dropped})" if dropped not in ("", removal.name) else ""
    say(f"Removed {removal.name}{which}")


def show_replicas(replicas: Sequence[ReplicaInfo]) -> None:
    table = new_table("id", "host", "engine", "changes", "resident", "transient")
    for each in replicas:
        changes = "has all" if each.has_all_changes else "behind"
        held = (" ".join(each.resident), " ".join(each.transient))
        table.add_row(each.id, each.host, each.engine, changes, *held)
    console.print(table)


def moment(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def pairs(mapping: Mapping[Any, object]) -> str:
    return " ".join(f"{key}={value!r}" for key, value in mapping.items())


def _versions(name: str, numbers: Sequence[int]) -> str:
    return ", ".join(f"{name}@{number}" for number in numbers)


def _current(adapter: AdapterInfo) -> str:
    return "transient" if adapter.is_transient else str(adapter.version or "staged")


def _split(adapter: AdapterInfo) -> str:
    return ", ".join(f"{number} ({share:g}%)" for number, share in adapter.traffic.items())


def _facts(adapter: AdapterInfo, version: VersionInfo) -> str:
    number, use = version.version, version.use
    facts = [
        *(f"alias {alias}" for alias, target in adapter.aliases.items() if target == number),
        f"{adapter.traffic[number]:g}% of the traffic" if number in adapter.traffic else "",
        pairs(version.labels),
        f"requests on this replica: {use.requests}, errors: {use.errors}",
        f"feedback: {rated}" if (rated := scores(version.feedback)) else "",
        f"from {quote(version.source)}" if version.source else "",
        f"added by {version.added_by}" if version.added_by else "",
    ]
    return "; ".join(filter(None, facts))


def _summary(adapter: AdapterInfo) -> str:
    made_from = f", made from {adapter.made_from}" if adapter.made_from else ""
    template = ", with its own chat template" if adapter.has_chat_template else ""
    template += ", with its own tokenizer" if adapter.has_tokenizer else ""
    model = f"{adapter.name}{'@' if adapter.version else ', '}{_current(adapter)}"
    return f"{model}: {_kind(adapter)}{made_from}{template}"


def _kind(adapter: AdapterInfo) -> str:
    size = describe_size(adapter.rank, adapter.virtual_tokens)
    labels = f", labels {quote(adapter.label_names)}" if adapter.label_names else ""
    vectors = f", {adapter.pooling} pooling, {adapter.dimensions} dimensions" * bool(
        adapter.pooling
    )
    shared = ", shared" * adapter.shared
    return f"{adapter.kind and adapter.kind.label}, {size}{labels}{vectors}{shared}"


def _show_notes(adapter: AdapterInfo) -> None:
    show_notes(adapter.name, adapter.warnings, adapter.error)
