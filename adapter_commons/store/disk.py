"""File operations that hold up under a kill, a power cut and other processes."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

Stamp = tuple[tuple[int, int, int], ...]


def stamp_of(*files: Path) -> Stamp:
    """The stamp changes whenever one of the files does, and is empty if one is missing."""
    try:
        return tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, files))
    except OSError:
        return ()


def move_durably(staged: Path, file: Path) -> None:
    """`file` keeps its old content or gets all of `staged`, which is on the same disk."""
    sync(staged)
    staged.replace(file)
    sync(file.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, mode: int) -> Iterator[bool]:
    """`flock` a file or folder. Yields False if it is gone, or is busy and `mode` does not wait."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
            ours = os.path.samestat(os.fstat(descriptor), path.stat())
        except (FileNotFoundError, BlockingIOError):
            ours = False
        yield ours
