"""The JSON that the admin routes take and give."""

from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from adapter_commons.identity.options import Options
from adapter_server.lifecycle.description import AdapterInfo
from adapter_server.lifecycle.slots import KindSlots

_MAX_SOURCE_LENGTH = 4096
_MAX_MERGED = 32


class SourceBody(Options, extra="forbid", frozen=True):
    source: str = Field(
        min_length=1,
        max_length=_MAX_SOURCE_LENGTH,
        description="A folder or an s3:// URL under --adapter-roots, or a Hugging Face Hub id.",
    )
    subfolder: str | None = Field(default=None, max_length=_MAX_SOURCE_LENGTH)
    revision: str | None = Field(default=None, max_length=_MAX_SOURCE_LENGTH)


class MergeBody(BaseModel, extra="forbid"):
    merge: dict[str, FiniteFloat] = Field(
        min_length=1, max_length=_MAX_MERGED, description="LoRAs, and the weight of each."
    )


class ComposeBody(BaseModel, extra="forbid"):
    compose: tuple[str, str] = Field(description="A LoRA or table, and a soft prompt or prefix.")


class RollbackBody(BaseModel, extra="forbid"):
    version: int | None = Field(default=None, strict=True, description="Default: the previous one.")


class UnloadLoraBody(BaseModel):
    lora_name: str


class LoadLoraBody(UnloadLoraBody):
    lora_path: str = Field(min_length=1, max_length=_MAX_SOURCE_LENGTH)
    load_inplace: bool = False


class AdapterPage(BaseModel):
    object: Literal["list"] = "list"
    data: list[AdapterInfo]
    total: int
    has_more: bool


class SlotList(BaseModel):
    object: Literal["list"] = "list"
    base_model: str
    data: list[KindSlots]


class Removal(BaseModel):
    name: str
    deleted: Literal[True] = True
