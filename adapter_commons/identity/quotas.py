"""The bounds on a key, or on a whole tenant."""

from typing import Annotated, ClassVar, Self

from pydantic import BaseModel, Field, model_validator

from adapter_commons.identity.complaints import complaint
from adapter_commons.identity.names import MAX_NAME_LENGTH, is_prefix

NO_PREFIX = "prefix must be the start of a name up to a slash, such as 'acme/'"
_Bound = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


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
            raise complaint("prefix", NO_PREFIX)
        return self
