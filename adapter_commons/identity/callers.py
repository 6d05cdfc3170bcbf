"""Who calls: a scoped key, or someone to whom every name is open."""

from dataclasses import dataclass, field

from adapter_commons.errors import ForbiddenError, NotFoundError, quote
from adapter_commons.identity.keys import RESERVED_NAMES, Key
from adapter_commons.identity.quotas import TenantQuota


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


ADMIN, API_KEY, ANONYMOUS, PYTHON = map(Caller, RESERVED_NAMES[:4])
# Who ends a rollout on its evidence. No key can have this name.
SERVER = Caller("the server")
