"""The `max_running` of keys and of tenants, on this replica."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from adapter_commons.admission.capacity import Capacity
from adapter_commons.errors import BusyError
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.keys import Key
from adapter_commons.identity.quotas import TenantQuota


class RunningQuotas:
    """All secrets of a key count together. After a change, running requests keep the old bound."""

    def __init__(self) -> None:
        self._requests: Counter[str] = Counter()
        self._rooms: WeakValueDictionary[tuple[str, int], Capacity] = WeakValueDictionary()

    def rooms(self, caller: Caller) -> list[Capacity]:
        """Each of the caller's sequences takes a place in all of them, in this order."""
        bounds = [(_id(quota), quota.max_running) for quota in caller.quotas if quota.max_running]
        return [self._rooms.setdefault(bound, Capacity(bound[1])) for bound in bounds]

    @contextmanager
    def request(self, caller: Caller) -> Iterator[None]:
        """One more request for the model, unless the key or its tenant has as many as it may."""
        for quota in caller.quotas:
            if quota.max_running is not None and self._requests[_id(quota)] >= quota.max_running:
                raise BusyError(
                    f"this {quota.holder} may run {quota.max_running} requests at once; try again "
                    "when one has ended"
                )
        ids = list(map(_id, caller.quotas))
        self._requests.update(ids)
        try:
            yield
        finally:
            self._requests.subtract(ids)


def _id(quota: Key | TenantQuota) -> str:
    """A prefix ends in a slash, and a key's name has none."""
    return quota.name if isinstance(quota, Key) else quota.prefix
