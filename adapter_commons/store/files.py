"""Immutable adapter files, named by content digest. Workers read only from here.

Whoever uses a folder holds a shared `flock` on it, and deleting takes an exclusive one. That
covers other processes on the same store too, and a kill leaves no lock behind.
"""

import fcntl
import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal

from safetensors import SafetensorError

from adapter_commons.errors import UnavailableError, writing_to_disk
from adapter_commons.identity.adapter import Adapter
from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE, hash_files
from adapter_commons.store.disk import Stamp, locked, move_durably, stamp_of, sync

# Backups and checks run without torch.
if TYPE_CHECKING:
    from adapter_commons.identity.canonical import CanonicalAdapter

Fault = Literal["missing", "damaged"]
_SHARED, _EXCLUSIVE = fcntl.LOCK_SH, fcntl.LOCK_EX | fcntl.LOCK_NB
FILES = (CONFIG_FILE, WEIGHTS_FILE)
# The most that safetensors accepts.
_HEADER_BYTES = 10**8
_DIGEST = re.compile("[0-9a-f]{64}")
_FIELDS = {field.name for field in fields(Adapter)}


class Store:
    def __init__(self, root: Path) -> None:
        self._entries, self._scratch = root / "adapters", root / "scratch"
        self._entries.mkdir(exist_ok=True)
        self._scratch.mkdir(exist_ok=True)
        # Another server on this store may lend the same digest.
        self._id, self._lent = uuid.uuid4().hex, dict[str, Path]()

    def path(self, digest: str) -> Path:
        return self._lent.get(digest) or self._entries / digest

    def digests(self) -> set[str]:
        return {entry.name for entry in self._entries.iterdir() if _DIGEST.fullmatch(entry.name)}

    def is_here(self, digest: str) -> bool:
        """False if `verify` would have to download it."""
        return True

    @contextmanager
    def put(
        self,
        canonical: "CanonicalAdapter",
        on_created: Callable[[str], None] = lambda _: None,
        *,
        durably: bool = True,
    ) -> Iterator[Adapter]:
        """Write the files, and keep them from collection while the caller records them.

        `on_created` gets the digest before anything that can fail, so that it can be collected.
        """
        with self.scratch() as staged:
            _write(canonical, staged)
            digest, size = hash_files(staged), size_of(staged)
            with self._place(digest, staged, on_created, durably):
                yield Adapter(
                    digest=digest,
                    size_bytes=size,
                    has_chat_template=bool(canonical.chat_templates),
                    **{
                        f.name: getattr(canonical, f.name)
                        for f in fields(canonical)
                        if f.name in _FIELDS
                    },
                )

    @contextmanager
    def lend(self, digest: str, canonical: "CanonicalAdapter") -> Iterator[None]:
        """Meanwhile `path` leads to files for an adapter that is never stored, such as a mix.

        The path is the same each time, since vLLM keys its prefix cache by it.
        """
        with self.scratch(f"{self._id}-{digest}") as folder:
            _write(canonical, folder)
            self._lent[digest] = folder
            try:
                yield
            finally:
                del self._lent[digest]

    def put_files(self, digest: str, staged: Path) -> None:
        """`staged` is a scratch folder whose files have that digest."""
        with self._place(digest, staged, lambda _: None, durably=True):
            pass

    def is_held(self, digest: str) -> bool:
        with locked(self.path(digest), _EXCLUSIVE) as is_free:
            return not is_free

    @contextmanager
    def hold(self, digest: str) -> Iterator[None]:
        """Keep the entry from collection, if it is still there. Never waits."""
        with locked(self.path(digest), _SHARED | fcntl.LOCK_NB):
            yield

    def verify(self, digest: str) -> None:
        """Raises unless the entry's files are there and match their digest."""
        if fault_of(self.path(digest), digest):
            raise UnavailableError("its files in the store are missing or damaged; add it again")

    @contextmanager
    def reading(self, digest: str) -> Iterator[Path]:
        """The entry's folder, verified. It raises afterwards if that was damaged meanwhile."""
        with self.hold(digest):
            stamp = self.stamp(digest)
            self.verify(digest)
            yield self.path(digest)
            if self.stamp(digest) != stamp:
                # A subclass would mend the files, and hide that damaged ones were read.
                Store.verify(self, digest)

    def outline(self, digest: str) -> bytes:
        """A hash that all intact entries share if they differ only in their tensors' values."""
        with (self.path(digest) / WEIGHTS_FILE).open("rb") as weights:
            header = weights.read(min(int.from_bytes(weights.read(8), "little"), _HEADER_BYTES))
        return hashlib.sha256((self.path(digest) / CONFIG_FILE).read_bytes() + header).digest()

    def stamp(self, digest: str) -> Stamp:
        """A stamp changes with any of the entry's files, and costs far less than `verify`."""
        return stamp_of(*(self.path(digest) / name for name in FILES))

    def recount(self, digest: str) -> None:
        """Call it after adding a file to an entry that is held."""

    def collect(self, digest: str, is_referenced: Callable[[str], bool]) -> bool:
        """Delete the entry unless it is referenced. False if it is held: try again later."""
        entry = self.path(digest)
        with locked(entry, _EXCLUSIVE) as ours:
            if ours and not is_referenced(digest):
                shutil.rmtree(entry)
            return ours or not entry.exists()

    @contextmanager
    def scratch(self, name: str = "") -> Iterator[Path]:
        """An empty folder on the store's disk, deleted afterwards."""
        folder = self._scratch / (name or uuid.uuid4().hex)
        with writing_to_disk(), self._claim(folder):
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def clear_scratch(self) -> None:
        """Delete what killed processes left behind."""
        for folder in self._scratch.iterdir():
            with locked(folder, _EXCLUSIVE) as ours:
                if ours:
                    shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _place(
        self, digest: str, staged: Path, on_created: Callable[[str], None], durably: bool
    ) -> Iterator[None]:
        entry = self.path(digest)
        with self._claim(entry):
            on_created(digest)
            for name in FILES:
                if durably or not _linked(staged / name, entry / name):
                    # An entry that exists is written again, which mends a damaged one.
                    move_durably(staged / name, entry / name)
            if durably:
                sync(self._entries)
            yield

    @contextmanager
    def _claim(self, folder: Path) -> Iterator[None]:
        """Create and hold `folder`, again if a collector got in between."""
        while True:
            folder.mkdir(exist_ok=True)
            with locked(folder, _SHARED) as ours:
                if ours:
                    yield
                    return


def _linked(staged: Path, file: Path) -> bool:
    """False if `file` exists. A version may rely on it, so what replaces it must be durable."""
    try:
        file.hardlink_to(staged)
    except OSError:
        return False
    staged.unlink()
    return True


def digest_of(canonical: "CanonicalAdapter") -> str:
    """The digest that a store would give it."""
    with TemporaryDirectory() as scratch:
        _write(canonical, Path(scratch))
        return hash_files(Path(scratch))


def fault_of(folder: Path, digest: str) -> Fault | None:
    try:
        if not all((folder / name).is_file() for name in FILES):
            return "missing"
        return None if hash_files(folder) == digest else "damaged"
    except OSError:
        return "damaged"


def size_of(folder: Path) -> int:
    size = 0
    for file in folder.iterdir():
        # A packed copy may be renamed meanwhile.
        with suppress(FileNotFoundError):
            size += file.stat().st_size
    return size


def _write(canonical: "CanonicalAdapter", folder: Path) -> None:
    from safetensors.torch import save_file

    (folder / CONFIG_FILE).write_text(json.dumps(canonical.config, sort_keys=True))
    try:
        # Unlike saving to bytes, this lets go of the GIL, so the event loop keeps running.
        save_file(canonical.tensors, folder / WEIGHTS_FILE)
    except SafetensorError as error:
        raise OSError(None, "the weights did not fit") from error
