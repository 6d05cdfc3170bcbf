"""Leases share their holds on stored files, since a hold takes a file descriptor."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from adapter_commons.store.files import Store


class Holds:
    """A thousand waiting mixes of 32 LoRAs would otherwise take half of the process's limit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._leases: Counter[str] = Counter()
        self._held: dict[str, ExitStack] = {}

    @contextmanager
    def hold(self, digest: str) -> Iterator[None]:
        """Each lease takes the hold anew, since the last one may have found no files to hold."""
        own = ExitStack()
        own.enter_context(self._store.hold(digest))
        with self._held.get(digest, ExitStack()):
            self._held[digest] = own
        self._leases[digest] += 1
        try:
            yield
        finally:
            self._leases[digest] -= 1
            if not self._leases[digest]:
                del self._leases[digest]
                self._held.pop(digest).close()
