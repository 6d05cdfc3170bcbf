"""Who calls: a scoped key, or someone to whom every name is open."""

import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Self

from pydantic import AwareDatetime, BaseModel, BeforeValidator, Field, TypeAdapter, model_validator

from adapter_commons.errors import NotFoundError, UnauthorizedError, quote
from adapter_commons.identity.complaints import complaint, matching
from adapter_commons.identity.names import MAX_NAME_LENGTH, is_name

# What events and usage call those who have no scoped key.
_RESERVED = ("admin", "api-key", "anonymous", "python", "api", "flag", "watch")
_LATEST = 10**11
_MOMENT = TypeAdapter(AwareDatetime)
_Bound = Annotated[int, Field(ge=0, lt=2**63, strict=True)]
_Name = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}",
        "start with a letter or digit, and use at most 64 ASCII letters, digits, dots, colons, "
        "dashes or underscores",
    ),
]


class KeyRole(StrEnum):
    USE = "use"
    MANAGE = "manage"
    MONITOR = "monitor"
    TRAIN = "train"


class KeyTerms(BaseModel, frozen=True):
    name: _Name
    prefix: str = Field(default="", max_length=MAX_NAME_LENGTH, description="Such as `acme/`.")
    role: KeyRole = KeyRole.USE
    max_adapters: _Bound | None = Field(default=None, description="Names under the prefix.")
    max_bytes: _Bound | None = Field(default=None, description="All their kept versions.")
    max_running: _Bound | None = Field(default=None, description="Sequences, on each replica.")
    expires_at: int | None = Field(default=None, description="In seconds since 1970.")


def _in_seconds(given: object) -> int | None:
    return None if given is None else int(_MOMENT.validate_python(given).timestamp())


class NewKey(KeyTerms, extra="forbid", frozen=True):
    expires_at: Annotated[int | None, BeforeValidator(_in_seconds, int | str | None)] = Field(
        default=None, description="In seconds since 1970, or such as `2030-01-31T00:00Z`."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name in _RESERVED:
            raise complaint("name", f"the name {self.name!r} is reserved")
        if self.role is KeyRole.MONITOR and self.prefix:
            raise complaint("prefix", "a monitor key reads all names' metrics, and takes no prefix")
        quotas = (self.max_adapters, self.max_bytes, self.max_running)
        is_prefix = self.prefix.endswith("/") and is_name(f"{self.prefix}x")
        if not is_prefix and (self.prefix or self.role in (KeyRole.USE, KeyRole.MANAGE)):
            raise complaint(
                "prefix", "prefix must be the start of a name up to a slash, such as 'acme/'"
            )
        if not self.prefix and any(quota is not None for quota in quotas):
            raise complaint(
                "prefix", "a quota binds only a key with a prefix; give one, or no quota"
            )
        if self.expires_at is not None and self.expires_at <= time.time():
            raise complaint("expires_at", "the time of expiry has passed")
        if (self.expires_at or 0) > _LATEST:
            raise complaint("expires_at", "the time of expiry is after the year 5000; leave it out")
        return self


class Key(KeyTerms, frozen=True):
    created_at: int
    revoked_at: int | None = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    def check_is_valid(self) -> None:
        if self.revoked_at is not None or self.has_expired:
            state = "has expired" if self.revoked_at is None else "was revoked"
            raise UnauthorizedError(f"this key {state}; ask for a new one")


@dataclass(frozen=True)
class Caller:
    name: str
    key: Key | None = None
    # The hash of its secret, which tells it from a later key of the same name.
    key_hash: str = field(default="", repr=False)

    @property
    def prefix(self) -> str:
        """The start of all names that the caller sees, which also identifies a tenant."""
        return self.key.prefix if self.key else ""

    def sees(self, name: str) -> bool:
        return name.startswith(self.prefix)

    def check_sees(self, name: str) -> None:
        """The refusal is the same whether or not the name exists."""
        if not self.sees(name):
            raise NotFoundError(
                f"no model is named {quote(name)}; this key's names start with {self.prefix!r}"
            )


ADMIN, API_KEY, ANONYMOUS, PYTHON = map(Caller, _RESERVED[:4])
# Who ends a rollout on its evidence. No key can have this name.
SERVER = Caller("the server")
