"""The values of `model` that wait for their adapters, and those that were admitted lately."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from adapter_commons.admission.limits import Room
from adapter_commons.catalog.records import Entry, Version
from adapter_commons.identity.adapter import Adapter, Kind, Selection
from adapter_server.serving.recency import Recency

MAX_MODELS = 256


class Demand:
    def __init__(self, rooms: Mapping[Kind, Room]) -> None:
        self.recency = Recency(rooms)
        self._waiting: Counter[str] = Counter()
        # The least recently used first.
        self._admitted: dict[str, tuple[tuple[Version, ...], tuple[Adapter, ...]]] = {}
        # The names that were loaded ahead of any request, after the start.
        self.preloaded: set[str] = set()
        # Any thread may read this.
        self.waiting_requests = 0

    @contextmanager
    def waiting(self, model: str) -> Iterator[None]:
        self._waiting[model] += 1
        self.waiting_requests += 1
        try:
            yield
        finally:
            self.waiting_requests -= 1
            self._waiting[model] -= 1
            if not self._waiting[model]:
                del self._waiting[model]

    def note(self, model: str, versions: tuple[Version, ...], *, has_run: bool = True) -> None:
        """`model` stands for these versions, which have just been loaded or used."""
        self.recency.note(versions, has_run=has_run)
        selection = Selection.of(version.adapter for version in versions)
        self._admitted.pop(model, None)
        self._admitted[model] = (versions, selection.adapters if selection else ())
        if len(self._admitted) > MAX_MODELS:
            del self._admitted[next(iter(self._admitted))]

    def follow(self, changes: Mapping[str, Entry | None]) -> None:
        def is_gone(version: Version) -> bool:
            entry = changes.get(version.name)
            return version.name in changes and not (entry and version.number in entry.in_service)

        kept = (item for item in self._admitted.items() if not any(map(is_gone, item[1][0])))
        self._admitted = dict(kept)
        self.recency.follow(changes)

    def resident(self, is_loaded: Callable[[Adapter], bool]) -> list[str]:
        return sorted(m for m, (_, held) in self._admitted.items() if all(map(is_loaded, held)))

    def resident_alone(self, is_loaded: Callable[[Adapter], bool]) -> list[str]:
        """Without those that are still loaded only because another name has the same weights."""
        models = self.resident(is_loaded)
        return [model for model in models if all(map(self.recency.has, self._admitted[model][0]))]

    def awaited(self) -> list[str]:
        return sorted(filter(None, self._waiting))[:MAX_MODELS]
