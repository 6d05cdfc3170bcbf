"""Counts each version's requests on this replica, for its description and for Prometheus."""

from dataclasses import dataclass
from statistics import median

from prometheus_client import CollectorRegistry, Counter, Histogram

from adapter_commons.catalog.records import Entry, Version
from adapter_server.replies import VersionUse
from adapter_server.serving.records import Fault, FinishedRequest

MAX_SERIES = 200
_RECENT = 100


@dataclass(slots=True)
class _Counts:
    requests: int = 0
    errors: int = 0
    first_token_s: tuple[float, ...] = ()


class VersionStats:
    """Prometheus hears only of the versions that are in a split, and of `MAX_SERIES` at most."""

    def __init__(self, registry: CollectorRegistry, buckets: tuple[float, ...]) -> None:
        start, labels = "adapter_server_version", ["adapter", "version"]
        self._counters = [
            Counter(f"{start}_{name}", meaning, labels, registry=registry)
            for name, meaning in (
                ("requests", "Requests that a split gave to the version."),
                ("errors", "Those that ended in an error."),
                ("failures", "Those errors that were no mistake of the caller's."),
                ("cut_off", "Those requests whose answer hit the length limit."),
            )
        ]
        self._first_token = Histogram(
            f"{start}_time_to_first_token_seconds",
            "From arrival to the first token, for a version in a split.",
            labels,
            registry=registry,
            buckets=buckets,
        )
        self._counts: dict[str, dict[int, _Counts]] = {}
        self._in_split: dict[str, set[int]] = {}
        self._series: set[tuple[str, int]] = set()

    def of(self, version: Version) -> VersionUse:
        counts = self._counts.get(version.name, {}).get(version.number) or _Counts()
        latency = round(1000 * median(counts.first_token_s), 1) if counts.first_token_s else None
        return VersionUse(requests=counts.requests, errors=counts.errors, first_token_ms=latency)

    def count(self, version: Version, request: FinishedRequest) -> None:
        key, latencies = (version.name, version.number), request.first_token_seconds
        counts = self._counts.setdefault(version.name, {}).setdefault(version.number, _Counts())
        counts.requests += 1
        counts.errors += bool(request.fault)
        counts.first_token_s = (*counts.first_token_s, *latencies)[-_RECENT:]
        is_in_split = version.number in self._in_split.get(version.name, ())
        if is_in_split and len(self._series) < MAX_SERIES:
            self._series.add(key)
        if key in self._series and version.name in request.draw.splits:
            facts = (True, request.fault, request.fault is Fault.FAILURE, request.is_cut_off)
            for counter, is_so in zip(self._counters, facts, strict=True):
                counter.labels(*key).inc(bool(is_so))
            for seconds in latencies:
                self._first_token.labels(*key).observe(seconds)

    def follow(self, name: str, entry: Entry | None) -> None:
        """After a change of that name."""
        split = set(entry.release.traffic) if entry else set()
        for number in self._in_split.pop(name, set()) - split:
            self._series.discard((name, number))
            for metric in (*self._counters, self._first_token):
                metric.remove(name, number)
        if split:
            self._in_split[name] = split
        if (old := self._counts.pop(name, None)) and entry:
            self._counts[name] = {
                v.number: old[v.number] for v in entry.versions if v.number in old
            }
