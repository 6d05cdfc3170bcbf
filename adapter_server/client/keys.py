"""The methods of `Client` for keys and quotas."""

from datetime import datetime, timedelta
from typing import Any, TypedDict, Unpack

from adapter_commons.identity.keys import Key
from adapter_commons.identity.quotas import TenantQuota
from adapter_server.client.api import Connection, route
from adapter_server.client.changing import given
from adapter_server.replies import CallerInfo, CreatedKey, KeyInfo, Rotation

Moment = datetime | int | str | None


class _Bounds(TypedDict, total=False):
    max_adapters: int | None
    max_bytes: int | None
    max_running: int | None


class _Terms(_Bounds, total=False):
    expires_at: Moment


class Keeping:
    _server: Connection

    def create_key(
        self,
        name: str,
        prefix: str = "",
        role: str = "use",
        *,
        max_adapters: int | None = None,
        max_bytes: int | None = None,
        max_running: int | None = None,
        expires_at: Moment = None,
    ) -> CreatedKey:
        """The reply's `key` is the secret, which cannot be read again."""
        bounds = given(max_adapters=max_adapters, max_bytes=max_bytes, max_running=max_running)
        body = {"name": name, "prefix": prefix, "role": role, "expires_at": _sent(expires_at)}
        return CreatedKey(**self._server.call("POST", "/v1/keys", json=body | bounds))

    def list_keys(self) -> list[KeyInfo]:
        return [KeyInfo(**row) for row in self._server.call("GET", "/v1/keys")["data"]]

    def update_key(self, name: str, **terms: Unpack[_Terms]) -> Key:
        """The secret stays. None removes a quota or the expiry."""
        body = {field: _sent(value) for field, value in terms.items()}
        return Key(**self._server.call("PATCH", route("keys", name), json=body))

    def rotate_key(self, name: str, overlap: timedelta | float = 3600) -> Rotation:
        """The old secret works for `overlap` seconds more. The name `admin` is the admin key."""
        seconds = overlap.total_seconds() if isinstance(overlap, timedelta) else overlap
        target, body = f"{route('keys', name)}/rotate", {"overlap_seconds": seconds}
        return Rotation(**self._server.call("POST", target, json=body))

    def revoke_key(self, name: str) -> Key:
        return Key(**self._server.call("DELETE", route("keys", name)))

    def set_quota(self, prefix: str, **bounds: Unpack[_Bounds]) -> TenantQuota:
        """For all keys under the prefix together. None removes a bound, and the others stay."""
        body = {"prefix": prefix, **bounds}
        return TenantQuota(**self._server.call("PATCH", "/v1/quotas", json=body))

    def list_quotas(self) -> list[TenantQuota]:
        return [TenantQuota(**row) for row in self._server.call("GET", "/v1/quotas")["data"]]

    def get_caller(self) -> CallerInfo:
        return CallerInfo(**self._server.call("GET", "/v1/caller"))


def _sent(value: Any) -> Any:
    return int(value.timestamp()) if isinstance(value, datetime) else value
