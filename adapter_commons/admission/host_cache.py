"""Decides which adapters of one kind are in the workers' host memory."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from adapter_commons.admission.gate import Gate
from adapter_commons.identity.adapter import Adapter


class Loader(Protocol):
    """Loads and unloads take effect in the order in which they were started."""

    async def verify(self, adapter: Adapter) -> None:
        """Raise unless the stored adapter can be loaded."""

    async def load(self, adapter: Adapter) -> None: ...

    async def unload(self, adapter: Adapter) -> None: ...


@dataclass(frozen=True)
class Admission:
    # The adapter stays loaded until this is closed.
    place: ExitStack
    # How long the load took, for the one request that caused it.
    load_seconds: float | None


class HostCache:
    """An LRU of `capacity` adapters, of which at most `max_in_use` are in use at a time."""

    def __init__(self, capacity: int, max_in_use: int, loader: Loader) -> None:
        assert max_in_use <= capacity, "or a load might find nothing to evict"
        self.gate = Gate(max_in_use)
        self._capacity = capacity
        self._loader = loader
        self._loaded: OrderedDict[str, Adapter] = OrderedDict()
        self._loading: dict[str, asyncio.Task[None]] = {}
        # Loads that have been given their room. Each waits for an engine step, so they overlap.
        self._arriving = 0
        self._unloading: dict[str, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._loaded)

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded)

    def __contains__(self, digest: object) -> bool:
        return digest in self._loaded

    async def use(self, adapter: Adapter) -> Admission:
        """Wait for the adapter's turn, and load it."""
        digest, load_seconds = adapter.digest, None
        await self.gate.enter(digest)
        with ExitStack() as place:
            place.callback(self.gate.leave, digest)
            # A load is shared, and ends even if all who wait for it give up.
            if digest in self._loading:
                await asyncio.shield(self._loading[digest])
            elif digest not in self._loaded:
                started = time.monotonic()
                await asyncio.shield(self._start_loading(adapter))
                load_seconds = time.monotonic() - started
            self._loaded.move_to_end(digest)
            return Admission(place.pop_all(), load_seconds)

    async def drop(self, digest: str) -> bool:
        """Unload the adapter if it is loaded. False if it is in use: try again later."""
        if self.gate.in_use(digest):
            return False
        if digest in self._loaded:
            await asyncio.shield(self._start_unloading(digest))
        return True

    def check_integrity(self) -> None:
        self.gate.check_integrity()
        assert len(self._loaded) + self._arriving <= self._capacity
        assert all(map(self.gate.in_use, self._loading))

    def _start_loading(self, adapter: Adapter) -> asyncio.Task[None]:
        self.gate.join(adapter.digest)
        self._loading[adapter.digest] = asyncio.create_task(self._load(adapter))
        return self._loading[adapter.digest]

    async def _load(self, adapter: Adapter) -> None:
        try:
            await self._loader.verify(adapter)
            if adapter.digest in self._unloading:
                await self._unloading[adapter.digest]
            await self._make_room_and_load(adapter)
        finally:
            del self._loading[adapter.digest]
            self.gate.leave(adapter.digest)

    async def _make_room_and_load(self, adapter: Adapter) -> None:
        if len(self._loaded) + self._arriving == self._capacity:
            self._start_unloading(next(d for d in self._loaded if not self.gate.in_use(d)))
        self._arriving += 1
        try:
            # As a task, so that it starts after every unload that made room.
            await asyncio.create_task(self._loader.load(adapter))
            self._loaded[adapter.digest] = adapter
        finally:
            self._arriving -= 1

    def _start_unloading(self, digest: str) -> asyncio.Task[None]:
        task = asyncio.create_task(self._loader.unload(self._loaded.pop(digest)))
        task.add_done_callback(lambda _: self._unloading.pop(digest))
        self._unloading[digest] = task
        return task
