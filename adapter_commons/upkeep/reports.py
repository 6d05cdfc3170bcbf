"""What a backup, a restore and a check say of themselves. Clients read these too."""

from typing import Literal

from pydantic import BaseModel, Field

from adapter_commons.identity.keys import Key


class BackupInfo(BaseModel):
    base_model: str
    created_at: int = Field(description="The moment of its catalog, in seconds since 1970.")
    adapters: int
    versions: int
    lacking: list[str] = Field(description="The versions whose files were missing or damaged.")


class Backup(BackupInfo):
    path: str
    size_bytes: int


class Restoration(BackupInfo):
    keys: list[Key] = Field(description="Those that work in the restored store.")
    next_version: int = Field(description="What the next version of any name is numbered.")


class Mending(BaseModel):
    mended: list[str] = Field(description="The versions whose files came from the backup.")
    unmended: list[str] = Field(description="Those that need files which the backup lacks.")


class Finding(BaseModel):
    kind: Literal["missing", "damaged", "orphaned"]
    path: str = Field(description="Within the store's folder or bucket.")
    versions: list[str] = Field(default=[], description="Those that need these files.")
    remedy: str


class StoreCheck(BaseModel):
    checked: int = Field(description="How many stored adapters were hashed.")
    findings: list[Finding]
    next: str | None = Field(default=None, description="The `after` of the next page, if any.")
