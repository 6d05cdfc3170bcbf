"""Adds residency, slot counts and the store's health to `/metrics`, as of each scrape."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from adapter_server.catalog_copy.follower import Follower
from adapter_server.catalog_copy.registry import Registry
from adapter_server.serving.residency import Residency
from adapter_server.serving.stats import Stats


class StoreMetrics(Collector):
    def __init__(self, folder: Path, follower: Follower) -> None:
        self._folder, self._follower, self._backed_up_at = folder, follower, 0.0

    def note_backup(self) -> None:
        self._backed_up_at = time.time()

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, value: float) -> Metric:
            return GaugeMetricFamily(f"adapter_server_{name}", meaning, value)

        yield gauge("catalog_up", "1 while it follows the catalog.", self._follower.is_in_touch)
        yield gauge("backup_timestamp_seconds", "Of the last one it sent.", self._backed_up_at)
        with suppress(OSError):
            disk = shutil.disk_usage(self._folder)
            yield gauge("store_free_bytes", "On the disk of the store or the cache.", disk.free)
            yield gauge("store_disk_bytes", "The size of that disk.", disk.total)


class ResidencyMetrics(Collector):
    def __init__(self, residency: Residency, registry: Registry, stats: Stats) -> None:
        self._residency, self._registry, self._stats = residency, registry, stats
        self._snapshot: list[Metric] = []

    async def refresh(self) -> None:
        """Takes a snapshot before each scrape, since a scrape runs in a thread."""
        await self._residency.refresh_slots()
        self._snapshot = [self._tiers(), *self._by_kind()]

    def collect(self) -> list[Metric]:
        return self._snapshot

    def _tiers(self) -> Metric:
        meaning = "Where the current version is: 0 on disk, 1 in host memory, 2 in a device slot."
        tiers = GaugeMetricFamily("adapter_server_residency", meaning, labels=["adapter"])
        entries = self._registry.entries
        for name in sorted(self._stats.labelled & entries.keys()):
            tiers.add_metric([name], self._residency.tier(entries[name].shown.adapter))
        return tiers

    def _by_kind(self) -> Iterator[Metric]:
        residency = self._residency
        for event in ("hits", "misses", "evictions"):
            name = f"adapter_server_slot_{event}"
            counts = CounterMetricFamily(name, f"Device slot {event}.", labels=["kind"])
            for kind, report in residency.slots.items():
                if self._residency.rooms[kind].slots:
                    counts.add_metric([kind], getattr(report, event))
            yield counts
        loaded = GaugeMetricFamily(
            "adapter_server_loaded_adapters", "Adapters in host memory.", labels=["kind"]
        )
        waiting = GaugeMetricFamily(
            "adapter_server_waiting_requests", "Requests that wait for room.", labels=["kind"]
        )
        for kind, cache in residency.caches.items():
            loaded.add_metric([kind], len(cache))
            waiting.add_metric([kind], cache.waiting())
        yield from (loaded, waiting)
