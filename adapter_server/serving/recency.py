"""What the workers would hold if no two names had equal weights.

Names with equal weights share one copy in memory, so its real place would tell a tenant that
another has the same weights, and when it uses them. Tenants are shown this order of use instead.
"""

from collections.abc import Iterable, Mapping

from adapter_commons.admission.limits import Room
from adapter_commons.catalog.records import Entry, Version
from adapter_commons.identity.adapter import Kind

# A name and one of its digests. The least recently used come first.
_Order = dict[tuple[str, str], None]


class Recency:
    def __init__(self, rooms: Mapping[Kind, Room]) -> None:
        self._rooms = rooms
        self._loaded: dict[Kind, _Order] = {kind: {} for kind in rooms}
        self._in_slots: dict[Kind, _Order] = {kind: {} for kind in rooms}

    def note(self, versions: Iterable[Version], *, has_run: bool) -> None:
        """`versions` have just been loaded. Only a request that runs puts them into slots."""
        for version in versions:
            for part in version.adapter.stored:
                if room := self._rooms.get(part.kind):
                    _use(self._loaded[part.kind], (version.name, part.digest), room.loaded)
                    if has_run:
                        _use(self._in_slots[part.kind], (version.name, part.digest), room.slots)

    def follow(self, changes: Mapping[str, Entry | None]) -> None:
        """Weights that have lost their version would be unloaded."""
        for order in (*self._loaded.values(), *self._in_slots.values()):
            for name, digest in [use for use in order if use[0] in changes]:
                if not (entry := changes[name]) or digest not in entry.digests:
                    del order[name, digest]

    def has(self, version: Version) -> bool:
        parts = (part for part in version.adapter.stored if part.kind in self._rooms)
        return all((version.name, part.digest) in self._loaded[part.kind] for part in parts)

    def loaded(self, prefix: str) -> set[str]:
        """The digests that the names under the prefix would have in memory."""
        return _digests(self._loaded.values(), prefix)

    def in_slots(self, prefix: str) -> set[str]:
        return _digests(self._in_slots.values(), prefix)


def _use(order: _Order, use: tuple[str, str], room: int) -> None:
    order.pop(use, None)
    order[use] = None
    if len(order) > room:
        del order[next(iter(order))]


def _digests(orders: Iterable[_Order], prefix: str) -> set[str]:
    return {digest for order in orders for name, digest in order if name.startswith(prefix)}
