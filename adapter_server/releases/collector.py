"""Frees the files and the worker memory of versions that are gone and no longer used."""

import asyncio
import logging
import time
from functools import partial

from adapter_commons.store.folder import StoreFolder
from adapter_server.catalog_copy.follower import POLL_SECONDS
from adapter_server.catalog_copy.registry import Registry
from adapter_server.serving.residency import Residency

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# Other servers on the store hear of a change before its files go.
_GRACE_SECONDS = 3 * POLL_SECONDS
# After so long, a replica has let go of what a change has freed.
COLLECTED_SECONDS = _GRACE_SECONDS + 2 * _TICK_SECONDS


class Collector:
    def __init__(self, folder: StoreFolder, registry: Registry, residency: Residency) -> None:
        self._folder, self._store, self._catalog = folder, folder.store, folder.catalog
        self._registry, self._residency = registry, residency
        # Digests that may have no version left, and when to look. A kill may have left any.
        self._orphans = dict.fromkeys(self._store.digests(), 0.0)
        self._sweeps_elsewhere = True

    def note(self, digest: str) -> None:
        """These files may have lost their last version, or may never get one."""
        self._orphans[digest] = time.monotonic() + _GRACE_SECONDS

    def sweep_elsewhere(self) -> None:
        """Has the caches cleared that stopped replicas have left on this machine."""
        self._sweeps_elsewhere = True

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self.collect()
            except Exception:  # Loaded adapters keep serving while the disk is in trouble.
                logger.exception("Housekeeping failed, and will be tried again")
                await asyncio.sleep(20 * _TICK_SECONDS)

    async def collect(self) -> None:
        if self._sweeps_elsewhere:
            self._sweeps_elsewhere = False
            await asyncio.to_thread(self._folder.clear_idle_caches)
        for digest, due in self._orphans.copy().items():
            if due > time.monotonic():
                continue
            del self._orphans[digest]
            if self._registry.references(digest):
                continue
            done = False
            try:
                # Files first: once they are gone, nothing can load the adapter again.
                delete = partial(self._store.collect, digest, self._catalog.is_referenced)
                done = await asyncio.to_thread(delete) and await self._residency.forget(digest)
            finally:
                if not done:
                    self._orphans.setdefault(digest, due)
