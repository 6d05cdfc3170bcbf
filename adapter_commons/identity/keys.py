"""A scoped key: its terms, the bodies that create and change it, and when it stops working."""

import time
from enum import StrEnum
from typing import Annotated, ClassVar, Self

from pydantic import AwareDatetime, BeforeValidator, Field, TypeAdapter, model_validator

from adapter_commons.errors import RequestError, UnauthorizedError, quote
from adapter_commons.identity.complaints import complaint, matching
from adapter_commons.identity.names import MAX_NAME_LENGTH, is_prefix
from adapter_commons.identity.quotas import NO_PREFIX, Bounds

# What events and usage call those who have no scoped key.
RESERVED_NAMES = ("admin", "api-key", "anonymous", "python", "api", "flag", "watch")
_LATEST = 10**11
_ONLY_PREFIXED = "a quota binds only a key with a prefix"
_MOMENT = TypeAdapter(AwareDatetime)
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
        if self.name in RESERVED_NAMES:
            raise complaint("name", f"the name {self.name!r} is reserved")
        if self.role is KeyRole.MONITOR and self.prefix:
            raise complaint("prefix", "a monitor key reads all names' metrics, and takes no prefix")
        needs_prefix = self.role in (KeyRole.USE, KeyRole.MANAGE)
        if not is_prefix(self.prefix) and (self.prefix or needs_prefix):
            raise complaint("prefix", NO_PREFIX)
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
