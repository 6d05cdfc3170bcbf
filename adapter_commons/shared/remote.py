"""The adapters in the bucket: uploads, downloads and collection."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from adapter_commons.catalog.copies import GRACE_SECONDS, Copies
from adapter_commons.errors import OutageError
from adapter_commons.sources.bucket import Bucket
from adapter_commons.store.files import FILES

logger = logging.getLogger(__name__)
_FOLDER = "adapters"
_SWEEP_SECONDS = GRACE_SECONDS / 6


class Remote:
    def __init__(self, bucket: Bucket, copies: Copies) -> None:
        self._bucket, self._copies = bucket, copies

    def upload(self, digest: str, folder: Path) -> None:
        """A copy that exists is written again, which mends a damaged one."""
        key = self._copies.claim(digest)
        try:
            for name in FILES:
                self._bucket.upload(folder / name, f"{_FOLDER}/{key}/{name}")
        except FileNotFoundError as error:
            raise OutageError.of("the bucket") from error
        if not self._copies.mark_stored(key):
            self._delete(key)
            raise OutageError("its upload was held up too long, and nothing was changed; try again")

    def download(self, digest: str, folder: Path) -> None:
        """Fetches whichever files the bucket has. The caller checks them."""
        if key := self._copies.key(digest):
            with suppress(FileNotFoundError):
                for name in FILES:
                    self._bucket.download(f"{_FOLDER}/{key}/{name}", folder / name)

    def keep(self, digest: str, seconds: int) -> None:
        self._copies.keep(digest, seconds)

    def place(self, digest: str) -> str:
        return f"{_FOLDER}/{self._copies.key(digest) or f'{digest}-*'}"

    def delete(self, digests: Collection[str]) -> None:
        """Those that nothing refers to, without their grace time."""
        for key in (doomed := self._copies.doom(digests)):
            self._delete(key)
        self._copies.forget(doomed)

    def strays(self) -> set[str]:
        """What lies among the adapters, and has no record in the catalog."""
        found = self._bucket.entries(_FOLDER)
        # Some servers keep a folder after its last file has gone.
        unknown = (name for name in found.keys() - self._copies.keys())
        places = {f"{_FOLDER}/{name}": found[name] for name in unknown}
        return {at for at, size in places.items() if size is not None or self._bucket.entries(at)}

    def sweep(self, in_use: Collection[str], *, may_delete: bool = True) -> None:
        """Keep `in_use` for another grace time, and delete what nobody has kept."""
        deleted, deadline = [], time.monotonic() + _SWEEP_SECONDS
        for key in self._copies.sweep(in_use, may_doom=may_delete):
            # The rest come up again. The next sweep must not be late.
            if time.monotonic() < deadline:
                self._delete(key)
                deleted.append(key)
        if deleted:
            self._copies.forget(deleted)

    @contextmanager
    def sweeping(self, in_use: Callable[[], Collection[str]]) -> Iterator[None]:
        stop = threading.Event()

        def sweep_until_stopped() -> None:
            in_touch_since = time.monotonic()
            while not stop.wait(_SWEEP_SECONDS):
                try:
                    # After an outage, the other replicas get time to say what they use.
                    settled = time.monotonic() - in_touch_since > GRACE_SECONDS
                    self.sweep(in_use(), may_delete=settled)
                except Exception as error:
                    logger.warning("Collection waits: %r", error.__cause__ or error)
                    in_touch_since = time.monotonic()

        threading.Thread(target=sweep_until_stopped, name="adapter-sweep", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _delete(self, key: str) -> None:
        for name in FILES:
            self._bucket.delete(f"{_FOLDER}/{key}/{name}")
