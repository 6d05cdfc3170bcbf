"""Who calls: a scoped key, or someone to whom every name is open."""

import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, ClassVar, Self

from pydantic import AwareDatetime, BaseModel, BeforeValidator, Field, TypeAdapter, model_validator

from adapter_commons.errors import (
    ForbiddenError,
    NotFoundError,
    RequestError,
    UnauthorizedError,
    quote,
)
from adapter_commons.identity.complaints import complaint, matching
from adapter_commons.identity.names import MAX_NAME_LENGTH, is_prefix

# What events and usage call those who have no scoped key.
_RESERVED = ("admin", "api-key", "anonymous", "python", "api", "flag", "watch")
_LATEST = 10**11
_NO_PREFIX = "prefix must be the start of a name up to a slash, such as 'acme/'"
_ONLY_PREFIXED = "a quota binds only a key with a prefix"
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


class Bounds(BaseModel, frozen=True):
    max_adapters: _Bound | None = Field(default=None, description="Names under the prefix.")
    max_bytes: _Bound | None = Field(default=None, description="All their kept versions.")
    max_running: _Bound | None = Field(default=None, description="Sequences, on each replica.")

    @property
    def bounds_storage(self) -> bool:
        return self.max_adapters is not None or self.max_bytes is not None

    @property
    def bounds_anything(self) -> bool:
        return self.bounds_storage or self.max_running is not None


class TenantQuota(Bounds, frozen=True):
    """It binds all keys under the prefix together."""

    holder: ClassVar = "tenant"
    prefix: str


class QuotaUpdate(Bounds, extra="forbid", frozen=True):
    """What is left out stays as it is, and null removes a bound."""

    prefix: str = Field(max_length=MAX_NAME_LENGTH, description="Such as `acme/`.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not is_prefix(self.prefix):
            raise complaint("prefix", _NO_PREFIX)
        return self


class KeyTerms(Bounds, frozen=True):
    name: _Name
    prefix: str = Field(default="", max_length=MAX_NAME_LENGTH, description="Such as `acme/`.")
    role: KeyRole = KeyRole.USE
    expires_at: int | None = Field(default=None, description="In seconds since 1970.")


def _in_seconds(given: object) -> int | None:
    if given is None:
        return None
    if (seconds := int(_MOMENT.validate_python(given).timestamp())) <= time.time():
        raise complaint("expires_at", "the time of expiry has passed")
    if seconds > _LATEST:
        raise complaint("expires_at", "the time of expiry is after the year 5000; leave it out")
    return seconds


_Expiry = Annotated[
    int | None,
    BeforeValidator(_in_seconds, int | str | None),
    Field(description="In seconds since 1970, or such as `2030-01-31T00:00Z`."),
]


class NewKey(KeyTerms, extra="forbid", frozen=True):
    expires_at: _Expiry = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name in _RESERVED:
            raise complaint("name", f"the name {self.name!r} is reserved")
        if self.role is KeyRole.MONITOR and self.prefix:
            raise complaint("prefix", "a monitor key reads all names' metrics, and takes no prefix")
        needs_prefix = self.role in (KeyRole.USE, KeyRole.MANAGE)
        if not is_prefix(self.prefix) and (self.prefix or needs_prefix):
            raise complaint("prefix", _NO_PREFIX)
        if not self.prefix and self.bounds_anything:
            raise complaint("prefix", f"{_ONLY_PREFIXED}; give one, or no quota")
        return self


class Key(KeyTerms, frozen=True):
    holder: ClassVar = "key"
    created_at: int
    revoked_at: int | None = None
    rotated_at: int | None = Field(default=None, description="When a new secret replaced this one.")
    tenancy: int = Field(default=0, description="It changes when the prefix is purged.")

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    def check_is_valid(self) -> None:
        if self.revoked_at is not None:
            raise UnauthorizedError("this key was revoked; ask for a new one")
        if self.has_expired:
            state = "was replaced by a rotation" if self.rotated_at else "has expired"
            raise UnauthorizedError(f"this key {state}; ask for a new one")

    def ending_by(self, end: int | None) -> "Key":
        ends = filter(None, (end, self.expires_at))
        return self.model_copy(update={"expires_at": min(ends, default=None)})


# What a purge leaves of each secret. Its name is a reserved one.
PURGED_KEY = Key(name="api", created_at=0, revoked_at=1)


class KeyUpdate(Bounds, extra="forbid", frozen=True):
    """What is left out stays as it is, and null removes a bound or the expiry."""

    expires_at: _Expiry = None

    def applied_to(self, key: Key) -> Key:
        """A secret that was replaced never gets more time."""
        if self.bounds_anything and not key.prefix:
            raise RequestError(f"{_ONLY_PREFIXED}, and {quote(key.name)} has none")
        updated = key.model_copy(update=self.model_dump(exclude_unset=True))
        return updated.ending_by(key.expires_at) if key.rotated_at else updated


@dataclass(frozen=True)
class Caller:
    name: str
    key: Key | None = None
    # The hash of its secret, which tells it from a later key of the same name.
    key_hash: str = field(default="", repr=False)
    # Those of its tenant and of the tenants that it lies within, the widest first.
    tenant_quotas: tuple[TenantQuota, ...] = ()

    @property
    def prefix(self) -> str:
        """The start of all names that the caller sees, which also identifies a tenant."""
        return self.key.prefix if self.key else ""

    @property
    def cache_owner(self) -> str:
        """Unlike the prefix, it tells a tenant from an earlier one that was purged."""
        return f"{self.prefix}#{self.key.tenancy}" if self.key and self.key.tenancy else self.prefix

    @property
    def quotas(self) -> tuple[Key | TenantQuota, ...]:
        return (self.key, *self.tenant_quotas) if self.key else ()

    @property
    def max_bytes(self) -> int | None:
        return min((q.max_bytes for q in self.quotas if q.max_bytes is not None), default=None)

    def sees(self, name: str) -> bool:
        return name.startswith(self.prefix)

    def check_sees(self, name: str) -> None:
        """The refusal is the same whether or not the name exists."""
        if not self.sees(name):
            raise NotFoundError(
                f"no model is named {quote(name)}; this key's names start with {self.prefix!r}"
            )

    def check_may_set(self, switch: str) -> None:
        if self.key:
            raise ForbiddenError(f"{switch} affects other tenants; ask the admin to change it")

    def check_may_touch_shared(self, name: str) -> None:
        if self.key:
            raise ForbiddenError(
                f"{quote(name)} is shared, so only the admin key may manage it or use its weights; "
                "name it in a request's `model`, alone or as in `a+b`"
            )


ADMIN, API_KEY, ANONYMOUS, PYTHON = map(Caller, _RESERVED[:4])
# Who ends a rollout on its evidence. No key can have this name.
SERVER = Caller("the server")
