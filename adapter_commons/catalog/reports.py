"""What the catalog says of the past. Clients read these too, so they need no database."""

from datetime import date
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, Field

State = dict[str, Any] | None


class Action(StrEnum):
    ADD = "add"
    STAGE = "stage"
    PROMOTE = "promote"
    UPDATE = "update"
    ROLLBACK = "rollback"
    ROLLOUT = "rollout"
    RETIRE = "retire"
    HIDE = "hide"
    REMOVE = "remove"
    APPLY = "apply"
    CREATE_KEY = "create_key"
    ROTATE_KEY = "rotate_key"
    UPDATE_KEY = "update_key"
    REVOKE_KEY = "revoke_key"
    SET_QUOTA = "set_quota"
    PURGE = "purge"
    BEGIN_RESTORE = "begin_restore"
    RESTORE = "restore"


KEY_ACTIONS = (
    *(Action.CREATE_KEY, Action.ROTATE_KEY, Action.UPDATE_KEY, Action.REVOKE_KEY),
    *(Action.SET_QUOTA, Action.PURGE, Action.BEGIN_RESTORE, Action.RESTORE),
)
# A key may have the name of an adapter.
Subject = Literal["adapters", "keys"]


class Event(BaseModel):
    id: int
    time: int
    actor: str = Field(description="A key's name, or admin, anonymous, python, flag or watch.")
    action: str = Field(description=", ".join(Action))
    name: str = Field(description="Of the adapter or the key, or the prefix of a quota.")
    before: State
    after: State


class Belongings(BaseModel):
    """What the catalog has of a tenant."""

    prefix: str
    adapters: list[str] = Field(description="Hidden ones too.")
    versions: int
    size_bytes: int
    keys: list[str] = Field(description="Revoked ones too.")
    events: int
    requests: int = Field(description="With its keys, or for its names.")
    shared: list[str] = Field(description="Those of `adapters` that other tenants can use.")
    declared: list[str] = Field(description="Those that a flag or a watched folder has given.")
    derived: list[str] = Field(description="Other names' merges and pairs of them, which stay.")


class TenantUsage(BaseModel):
    prefix: str = Field(description="Empty for the callers that have none.")
    requests: int
    prompt_tokens: int
    completion_tokens: int


class UsageRow(BaseModel):
    day: date = Field(description="In UTC.")
    key: str = Field(description="A key's name, or admin, api-key or anonymous.")
    prefix: str
    model: str = Field(description="As the requests named it.")
    requests: int
    prompt_tokens: int
    completion_tokens: int
