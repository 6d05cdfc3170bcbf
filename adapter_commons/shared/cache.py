"""A `Store` whose folder is only a cache of the bucket. One process owns it."""

import shutil
import threading
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from adapter_commons.errors import UnavailableError
from adapter_commons.shared.remote import Remote
from adapter_commons.sources.peft_layout import hash_files
from adapter_commons.store.files import FILES, Store, size_of


class CachedStore(Store):
    """Only entries that are held can keep it above `max_bytes`."""

    def __init__(self, root: Path, remote: Remote, max_bytes: int) -> None:
        super().__init__(root)
        self._remote, self._max_bytes = remote, max_bytes
        # The event loop takes this lock, so nothing slower than a rename happens under it.
        self._lock = threading.Lock()
        self._held: Counter[str] = Counter()
        # The least recently used first.
        by_age = sorted(map(self.path, self.digests()), key=lambda entry: entry.stat().st_mtime)
        self._sizes = OrderedDict((entry.name, size_of(entry)) for entry in by_age)
        self._total = sum(self._sizes.values())

    def is_here(self, digest: str) -> bool:
        return digest in self._sizes

    @contextmanager
    def hold(self, digest: str) -> Iterator[None]:
        """Keeps the entry here, and its copy in the bucket."""
        with self._lock:
            self._held[digest] += 1
            if digest in self._sizes:
                self._sizes.move_to_end(digest)
        try:
            yield
        finally:
            with self._lock:
                self._held[digest] -= 1
                if not self._held[digest]:
                    del self._held[digest]

    def held(self) -> list[str]:
        with self._lock:
            return list(self._held)

    def verify(self, digest: str) -> None:
        """Downloads the entry if it is missing or damaged here."""
        with self.hold(digest):
            with suppress(UnavailableError):
                if self.is_here(digest):
                    return super().verify(digest)
            with self.scratch() as staged:
                self._remote.download(digest, staged)
                if hash_files(staged) != digest:
                    raise UnavailableError(
                        "its files in the bucket are missing or damaged; add it again"
                    )
                self._move_in(digest, staged)

    def recount(self, digest: str) -> None:
        size = size_of(self.path(digest))
        with self._lock:
            self._total += size - self._sizes.pop(digest, 0)
            self._sizes[digest] = size
        self.trim()

    def collect(self, digest: str, is_referenced: Callable[[str], bool]) -> bool:
        """Deletes only the cached copy. The bucket's copy goes once no replica holds it."""
        return self._evict(digest)

    def trim(self) -> None:
        while self._total > self._max_bytes:
            with self._lock:
                oldest = next((digest for digest in self._sizes if digest not in self._held), None)
            if oldest is None:
                return
            self._evict(oldest)

    @contextmanager
    def _place(
        self, digest: str, staged: Path, on_created: Callable[[str], None], durably: bool
    ) -> Iterator[None]:
        with self.hold(digest):
            on_created(digest)
            if durably:
                self._remote.upload(digest, staged)
            self._move_in(digest, staged)
            yield

    def _move_in(self, digest: str, staged: Path) -> None:
        """Nothing is synced, since what a power cut damages is downloaded again."""
        entry = self.path(digest)
        entry.mkdir(exist_ok=True)
        for name in FILES:
            (staged / name).replace(entry / name)
        self.recount(digest)

    def _evict(self, digest: str) -> bool:
        evicted = self._scratch / uuid.uuid4().hex
        with self._lock:
            if digest in self._held:
                return False
            with suppress(FileNotFoundError):
                self.path(digest).rename(evicted)
            self._total -= self._sizes.pop(digest, 0)
        shutil.rmtree(evicted, ignore_errors=True)
        return True
