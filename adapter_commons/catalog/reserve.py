"""Room on the catalog's disk that is kept for the changes which must work when it is full."""

import os
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 2**21
_STEP_BYTES = 2**17


class Reserve:
    """A file of random bytes, which no file system can compress. Servers may share it."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def fill(self) -> None:
        """Raises `OSError` unless the reserve is whole afterwards."""
        with self._file.open("ab") as opened:
            opened.write(os.urandom(max(RESERVE_BYTES - opened.tell(), 0)))

    def give_some(self) -> bool:
        """Returns some of its room to the disk. False if it has none left."""
        with suppress(OSError):
            if size := self._file.stat().st_size:
                os.truncate(self._file, max(size - _STEP_BYTES, 0))
                return True
        return False
