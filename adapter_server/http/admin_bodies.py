"""The JSON that the admin routes take and give."""

from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from adapter_commons.adapter import Kind
from adapter_commons.catalog.records import Entry, Origin, Version
from adapter_commons.options import Options
from adapter_server.lifecycle.manager import AdapterManager

_MAX_SOURCE_LENGTH = 4096
_MAX_MERGED = 32


class SourceBody(Options, extra="forbid", frozen=True):
    source: str = Field(
        min_length=1,
        max_length=_MAX_SOURCE_LENGTH,
        description="A folder under --adapter-roots, or a Hugging Face Hub id.",
    )
    subfolder: str | None = Field(default=None, max_length=_MAX_SOURCE_LENGTH)
    revision: str | None = Field(default=None, max_length=_MAX_SOURCE_LENGTH)


class MergeBody(BaseModel, extra="forbid"):
    merge: dict[str, FiniteFloat] = Field(
        min_length=1, max_length=_MAX_MERGED, description="LoRAs, and the weight of each."
    )


class ComposeBody(BaseModel, extra="forbid"):
    compose: tuple[str, str] = Field(description="A LoRA, and a soft prompt or prefix.")


class RollbackBody(BaseModel, extra="forbid"):
    version: int | None = Field(default=None, strict=True, description="Default: the previous one.")


class UnloadLoraBody(BaseModel):
    lora_name: str


class LoadLoraBody(UnloadLoraBody):
    lora_path: str = Field(min_length=1, max_length=_MAX_SOURCE_LENGTH)
    load_inplace: bool = False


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
    made_from: str | None = Field(default=None, description="The versions in a merge or a pair.")
    residency: str | None = Field(default=None, description="device, host or disk")
    versions: list[VersionInfo] = []
    use: UseInfo
    warnings: list[str] = []
    error: str | None = None


class AdapterPage(BaseModel):
    object: Literal["list"] = "list"
    data: list[AdapterInfo]
    total: int
    has_more: bool


class Removal(BaseModel):
    name: str
    deleted: Literal[True] = True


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
        made_from=adapter.made_from,
        residency=manager.residency.place(adapter).name.lower(),
        versions=[_describe_version(version) for version in entry.versions],
        use=use,
        warnings=list(adapter.warnings),
        error=manager.problem(entry.current) or error,
    )


def _describe_version(version: Version) -> VersionInfo:
    return VersionInfo(
        version=version.number,
        kind=version.adapter.kind,
        digest=version.adapter.digest,
        size_bytes=version.adapter.size_bytes,
        origin=version.origin,
        created_at=version.created_at,
    )
