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
    CREATE_KEY = "create_key"
    REVOKE_KEY = "revoke_key"


KEY_ACTIONS = (Action.CREATE_KEY, Action.REVOKE_KEY)
# A key may have the name of an adapter.
Subject = Literal["adapters", "keys"]


class Event(BaseModel):
    id: int
    time: int
    actor: str = Field(description="A key's name, or admin, anonymous, python, flag or watch.")
    action: str = Field(description=", ".join(Action))
    name: str = Field(description="Of the adapter, or of the key.")
    before: State
    after: State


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
