"""An adapter as the admin routes and the Python API describe it."""

from pydantic import BaseModel, Field

from adapter_commons.catalog.records import Entry, Origin, Version
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.classes import ProblemType
from adapter_server.lifecycle.lease import OVERFLOW_REMEDY
from adapter_server.lifecycle.manager import AdapterManager


class VersionInfo(BaseModel):
    version: int
    kind: Kind
    digest: str
    size_bytes: int
    origin: Origin
    created_at: int


class UseInfo(BaseModel):
    requests: int
    active: int
    last_used_at: int | None


class AdapterInfo(BaseModel):
    """A watched folder that was never accepted has only a name, its use and an error."""

    name: str
    version: int | None = None
    kind: Kind | None = None
    peft_type: str | None = None
    digest: str | None = None
    size_bytes: int | None = None
    rank: int | None = None
    virtual_tokens: int | None = None
    has_chat_template: bool = False
    has_tokenizer: bool = Field(default=False, description="Or generation settings of its own.")
    vocabulary: int | None = Field(default=None, description="Its token ids, if it was resized.")
    is_scaled: bool = Field(default=False, description="DoRA, IA3, or saved biases or norms.")
    is_text_only: bool = Field(default=False, description="Its vision tower is left out.")
    label_names: list[str] | None = Field(default=None, description="Of a classifier.")
    problem_type: ProblemType | None = None
    made_from: str | None = Field(default=None, description="The versions in a merge or a pair.")
    residency: str | None = Field(default=None, description="device, host or disk")
    versions: list[VersionInfo] = []
    use: UseInfo
    warnings: list[str] = []
    error: str | None = None


async def listed_names(
    manager: AdapterManager, search: str = "", loaded: bool = False
) -> list[str]:
    """Sorted, and with those of the watched folder that were refused."""
    await manager.follower.try_sync()
    await manager.residency.refresh_slots()
    entries = manager.registry.entries
    refused = [name for name in manager.source_errors if name not in entries]
    names = sorted([*manager.registry.names, *refused])
    if part := search.lower():
        names = [name for name in names if part in name.lower()]
    if loaded:
        tier = manager.residency.tier
        names = [name for name in names if name in entries and tier(entries[name].current.adapter)]
    return names


def describe_hidden(manager: AdapterManager, entry: Entry) -> AdapterInfo:
    info = describe(manager, entry.current.name, entry)
    info.error = "it is not served, since its flag or watched subfolder is gone; add or remove it"
    return info


def describe(manager: AdapterManager, name: str, entry: Entry | None) -> AdapterInfo:
    use = UseInfo.model_validate(manager.usage.of(name), from_attributes=True)
    error = manager.source_errors.get(name)
    if entry is None:
        return AdapterInfo(name=name, use=use, error=error)
    adapter = entry.current.adapter
    return AdapterInfo(
        name=name,
        version=entry.current.number,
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
        made_from=adapter.made_from,
        residency=manager.residency.tier(adapter).name.lower(),
        versions=[_describe_version(version) for version in entry.versions],
        use=use,
        warnings=[*adapter.warnings, *_overflows(manager, entry.current)],
        error=manager.residency.problem(entry.current.adapter) or error,
    )


def _overflows(manager: AdapterManager, version: Version) -> list[str]:
    count = manager.usage.of(version.name).overflows.get(version.adapter.digest)
    requests = f"{count} request{'s' * (count != 1)}"
    return [f"it overflowed in {requests} since the start; {OVERFLOW_REMEDY}"] if count else []


def _describe_version(version: Version) -> VersionInfo:
    return VersionInfo(
        version=version.number,
        kind=version.adapter.kind,
        digest=version.adapter.digest,
        size_bytes=version.adapter.size_bytes,
        origin=version.origin,
        created_at=version.created_at,
    )
