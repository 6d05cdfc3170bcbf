"""The JSON that the admin routes take and give."""

from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field, FiniteFloat

from adapter_commons.catalog.reports import TenantUsage, UsageRow
from adapter_commons.catalog.requests import MAX_MARKS, Arrival
from adapter_commons.identity.mixes import MAX_MERGED
from adapter_commons.identity.options import WithOptions
from adapter_server.replies import AdapterInfo

_MAX_SOURCE_LENGTH = 4096
_YEAR = 366 * 24 * 3600
MAX_PAGE = 1000
ItemT = TypeVar("ItemT")


class UploadFields(Arrival, WithOptions, frozen=True):
    pass


class DraftSource(WithOptions, extra="forbid", frozen=True):
    source: str = Field(
        min_length=1,
        max_length=_MAX_SOURCE_LENGTH,
        description="A folder or an s3:// URL under --adapter-roots, or a Hugging Face Hub id.",
    )
    subfolder: str | None = Field(default=None, max_length=_MAX_SOURCE_LENGTH)
    revision: str | None = Field(default=None, max_length=_MAX_SOURCE_LENGTH)


class SourceBody(Arrival, DraftSource, extra="forbid", frozen=True):
    pass


class MarksBody(BaseModel, extra="forbid"):
    sources: list[tuple[str, DraftSource]] = Field(
        max_length=MAX_MARKS, description="Each with the name that a refusal is to give."
    )


class RotationBody(BaseModel, extra="forbid"):
    overlap_seconds: float = Field(
        default=3600, ge=0, le=_YEAR, description="For so long, the old secret still works."
    )


class PurgeBody(BaseModel, extra="forbid"):
    prefix: str


class MergeBody(Arrival, extra="forbid", frozen=True):
    merge: dict[str, FiniteFloat] = Field(
        min_length=1, max_length=MAX_MERGED, description="LoRAs, and the weight of each."
    )


class ComposeBody(Arrival, extra="forbid", frozen=True):
    compose: tuple[str, str] = Field(description="A LoRA or table, and a soft prompt or prefix.")


class RollbackBody(BaseModel, extra="forbid"):
    version: int | None = Field(default=None, strict=True, description="Default: the previous one.")


class FeedbackBody(BaseModel, extra="forbid"):
    id: str = Field(description="The `id` of a reply.")
    score: float = Field(ge=-100, le=100, description="Such as 1 for good and 0 for bad.")


class AdvanceBody(BaseModel, extra="forbid"):
    id: int = Field(strict=True, description="The rollout's `id`.")


class UnloadLoraBody(BaseModel, extra="forbid"):
    lora_name: str
    # vLLM takes the first, and operators repeat the second. Neither has an effect there.
    lora_int_id: int | None = None
    lora_path: str | None = None


class LoadLoraBody(BaseModel, extra="forbid"):
    lora_name: str
    lora_path: str = Field(min_length=1, max_length=_MAX_SOURCE_LENGTH)
    load_inplace: bool = False
    is_3d_lora_weight: bool = Field(default=False, description="Either layout is read as it is.")


class Page(BaseModel, Generic[ItemT]):
    object: Literal["list"] = "list"
    data: list[ItemT]
    has_more: bool = False


class UsagePage(Page[UsageRow]):
    totals: list[TenantUsage] | None = Field(default=None, description="Over all pages.")


class AdapterPage(Page[AdapterInfo]):
    total: int
    offset: int = Field(default=0, description="How many come before this page.")
