"""Refuses an add that would pass a quota, before its body is read or its merge is made.

The catalog checks the stored sizes again, in the add's transaction.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from adapter_commons.catalog.quota import Holdings, check_quota
from adapter_commons.catalog.releases import surplus
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.keys import Key
from adapter_commons.identity.quotas import TenantQuota
from adapter_server.catalog_copy.registry import Registry


class Quotas:
    def __init__(self, registry: Registry, keep_versions: int) -> None:
        self._registry, self._keep_versions = registry, keep_versions
        # The names and sizes of the adds that are under way.
        self._pending: list[tuple[str, int]] = []

    @contextmanager
    def reserved(self, caller: Caller, name: str, size_bytes: int) -> Iterator[None]:
        """The add counts against the quota until the block is left."""
        for quota in caller.quotas:
            if quota.bounds_storage:
                self._check(quota, name, size_bytes)
        self._pending.append((name, size_bytes))
        try:
            yield
        finally:
            self._pending.remove((name, size_bytes))

    def _check(self, quota: Key | TenantQuota, name: str, size_bytes: int) -> None:
        entries = self._registry.entries
        held = self._registry.sizes_under(quota.prefix)
        pending = [add for add in self._pending if add[0].startswith(quota.prefix)]
        # It may be a retry with the same weights, which stores nothing. The catalog decides.
        if name in entries and not pending and size_bytes <= (quota.max_bytes or 0):
            return
        held += pending
        names, freed = {each for each, _ in held}, 0
        if name in entries and all(name != each for each, _ in self._pending):
            pushed_out = surplus(entries[name], self._keep_versions, activate=True)
            freed = sum(version.adapter.size_bytes for version in pushed_out)
        now = Holdings(len(names), sum(size for _, size in held))
        check_quota(quota, now, Holdings(name not in names, size_bytes - freed))
