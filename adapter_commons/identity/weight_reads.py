"""Tells whether a piece of work has read base weights, and so holds only for those weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_files: ContextVar[set[Path] | None] = ContextVar("weight_files", default=None)


@contextmanager
def watching_reads() -> Iterator[set[Path]]:
    """Gathers the files that this thread reads weights from. An inner block hides its own."""
    files: set[Path] = set()
    token = _files.set(files)
    try:
        yield files
    finally:
        _files.reset(token)


def note_read(file: Path) -> None:
    if (files := _files.get()) is not None:
        files.add(file)
