"""The output file. It is the only record of what is done, so a kill leaves nothing out of step."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from adapter_commons.errors import ConflictError, RequestError, quote
from adapter_server.batch.backlog import Backlog
from adapter_server.batch.lines import Result

_RESULT = msgspec.json.Decoder(Result)
_START = b'{"id":"batch_req_'


class Results:
    def __init__(self, path: Path, file: BinaryIO, backlog: Backlog) -> None:
        self._path, self._file, self._backlog = path, file, backlog

    def take_stock(self, *, retries_failed: bool) -> None:
        """Finds what earlier runs have done. An error whose row has been corrected is left out."""
        self._file.seek(0)
        start = 0
        for number, line in enumerate(self._file, 1):
            # A kill may have cut the last line short.
            if not line.endswith(b"\n") and line[: len(_START)] == _START[: len(line)]:
                self._file.truncate(start)
                break
            if line.strip():
                self._note(line, number, start, retries_failed)
            start += len(line)
        self._file.seek(0, os.SEEK_END)

    def add(self, line: int, result: bytes, has_failed: bool) -> None:
        start = self._file.tell()
        self._file.write(result)
        self._file.flush()
        self._backlog.note_result(line, start, len(result), has_failed)

    def put_in_order(self) -> None:
        """Replaces the file with one that has a line for each row, in the order of the input."""
        ordered = self._path.with_name(f".{self._path.name}.ordered")
        with ordered.open("wb") as new:
            shutil.copymode(self._path, ordered)
            for start, size in self._backlog.results():
                self._file.seek(start)
                new.write(self._file.read(size))
            new.flush()
            os.fsync(new.fileno())
        self._file.close()
        ordered.replace(self._path)

    def _note(self, line: bytes, number: int, start: int, retries_failed: bool) -> None:
        try:
            result = _RESULT.decode(line) if line.startswith(_START) else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            result = None
        own = result and self._backlog.line_of(result.id)
        if not result or not (own or result.has_failed):
            raise ConflictError(
                f"line {number} of {quote(str(self._path))} is no result of a request in this "
                "input, and nothing was done; remove that file, or give another -o"
            )
        if own and not (result.has_failed and retries_failed):
            self._backlog.note_result(own, start, len(line), result.has_failed)


@contextmanager
def open_results(path: Path, backlog: Backlog) -> Iterator[Results]:
    # It warns on a system without locks, which no other command needs.
    from filelock import FileLock, Timeout

    if path.exists() and not path.is_file():
        raise RequestError(f"{quote(str(path))} is no plain file, so no run could go on from it")
    path = path.resolve()
    lock = path.with_name(f".{path.name}.lock")
    try:
        with FileLock(lock, timeout=0), path.open("a+b") as file:
            yield Results(path, file, backlog)
    except Timeout as error:
        raise ConflictError(f"another run writes {quote(str(path))}; wait for it") from error
    except OSError as error:
        raise RequestError(
            f"{quote(str(path))} cannot be written ({error.strerror}); mend that, and run this "
            "again to go on"
        ) from error
