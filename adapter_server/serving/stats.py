"""Counts each name's requests, for listings and for Prometheus."""

import time
from collections.abc import Iterator, KeysView
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Histogram

from adapter_commons.catalog.records import Entry
from adapter_server.serving.records import Drafts, Fault, FinishedRequest
from adapter_server.serving.version_stats import VersionStats

MAX_LABELS = 200
# Shared by the names beyond `MAX_LABELS`. No adapter can be called this.
OTHER_LABEL = "_other"
_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)


@dataclass(slots=True)
class Use:
    """Since the server started."""

    requests: int = 0
    active: int = 0
    waiting: int = 0
    last_used_at: int | None = None
    # How many requests have overflowed, by the digest of the version.
    overflows: dict[str, int] = field(default_factory=dict)
    drafts: Drafts = field(default_factory=Drafts)

    @property
    def accepted_draft_share(self) -> float | None:
        return self.drafts.accepted / self.drafts.proposed if self.drafts.proposed else None


class Stats:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"adapter_server_{name}", meaning, ["adapter"], registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            name = f"adapter_server_{name}_seconds"
            return Histogram(name, meaning, ["adapter"], registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that named the adapter.")
        self._errors = counter("errors", "Requests that ended in an error.")
        self._prompt_tokens = counter("prompt_tokens", "Real prompt tokens.")
        self._new_tokens = counter("generation_tokens", "Generated tokens.")
        self._drafts = counter("draft_tokens", "Tokens that speculative decoding has proposed.")
        self._accepted = counter("accepted_draft_tokens", "Proposed tokens that were kept.")
        self._first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self._load = histogram("load", "From the store into the workers' memory.")
        # These have no label, so that they start at 0 and an alert sees their first rise.
        self._finished, self._failed, self._unloadable = (
            Counter(f"adapter_server_{name}", meaning, registry=registry)
            for name, meaning in (
                ("finished_requests", "Requests with prompts, also for the base model."),
                ("failed_requests", "Those that failed by no mistake of the caller's."),
                ("load_failures", "Requests whose adapter could not be loaded."),
            )
        )
        self._uses: dict[str, Use] = {}
        self.labelled: set[str] = set()
        self.versions = VersionStats(registry, _SECONDS)

    @property
    def names(self) -> KeysView[str]:
        """Those that have had a request."""
        return self._uses.keys()

    def of(self, name: str) -> Use:
        return self._uses.get(name) or Use()

    @contextmanager
    def active(self, name: str) -> Iterator[None]:
        """Around a request for the name, from its arrival on."""
        use = self._uses.setdefault(name, Use())
        if len(self.labelled) < MAX_LABELS:
            self.labelled.add(name)
        use.requests += 1
        use.active += 1
        use.last_used_at = int(time.time())
        try:
            yield
        finally:
            use.active -= 1

    @contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        use = self.of(name)
        use.waiting += 1
        try:
            yield
        finally:
            use.waiting -= 1

    def count(self, request: FinishedRequest) -> None:
        self._finished.inc()
        self._failed.inc(request.fault is Fault.FAILURE)
        # A mix may have several versions of one name.
        for name in {version.name for version in request.versions}:
            label = self._label(name)
            self._requests.labels(label).inc()
            self._errors.labels(label).inc(bool(request.fault))
            self._prompt_tokens.labels(label).inc(request.prompt_tokens)
            self._new_tokens.labels(label).inc(request.completion_tokens)
            for seconds in request.first_token_seconds:
                self._first_token.labels(label).observe(seconds)
            if (drafts := request.drafts).proposed:
                self.of(name).drafts += drafts
                self._drafts.labels(label).inc(drafts.proposed)
                self._accepted.labels(label).inc(drafts.accepted)
        for version in request.versions:
            if request.overflow and request.overflow.blames_adapters:
                overflows, digest = self.of(version.name).overflows, version.adapter.digest
                overflows[digest] = overflows.get(digest, 0) + 1
            # The name may have been removed while the request ran.
            if version.name in self._uses:
                self.versions.count(version, request)

    def record_load(self, name: str, seconds: float) -> None:
        self._load.labels(self._label(name)).observe(seconds)

    def record_load_failure(self) -> None:
        self._unloadable.inc()

    def follow(self, name: str, entry: Entry | None) -> None:
        """After a change of that name. A name that was removed gives up its label."""
        self.versions.follow(name, entry)
        if entry:
            return
        self._uses.pop(name, None)
        if name in self.labelled:
            self.labelled.remove(name)
            counters = (self._requests, self._errors, self._prompt_tokens, self._new_tokens)
            for metric in (*counters, self._drafts, self._accepted, self._first_token, self._load):
                metric.remove(name)

    def _label(self, name: str) -> str:
        return name if name in self.labelled else OTHER_LABEL
