"""A folder whose disk can be filled."""

import os
import resource
import subprocess
from contextlib import contextmanager, suppress


class SmallDisk:
    """A tmpfs of its own. Where mounting is not allowed, `is_real` is False."""

    def __init__(self, path, is_real):
        self.path, self.is_real = path, is_real

    def fill(self):
        """Takes all the room that is free now."""
        with suppress(OSError), (self.path / ".filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))

    def empty(self):
        (self.path / ".filler").unlink()


class LimitedFiles(SmallDisk):
    """Without a mount, the kernel's limit on a file's size stands in for the full disk.

    The limit is the size of SQLite's log, and rises by what the catalog's reserve gives up.
    """

    def __init__(self, path, patch):
        super().__init__(path, is_real=False)
        self._unlimited, truncate = resource.getrlimit(resource.RLIMIT_FSIZE), os.truncate

        def give_back(file, size):
            room = os.path.getsize(file) - size  # noqa: PTH202
            truncate(file, size)
            self._limit(resource.getrlimit(resource.RLIMIT_FSIZE)[0] + room)

        patch.setattr(os, "truncate", give_back)

    def fill(self):
        (log,) = self.path.rglob("catalog.sqlite-wal")
        self._limit(log.stat().st_size)

    def empty(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, self._unlimited)

    def _limit(self, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, self._unlimited[1]))


@contextmanager
def small_disk(path, patch):
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", path]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        disk = LimitedFiles(path, patch)
        try:
            yield disk
        finally:
            disk.empty()
        return
    try:
        yield SmallDisk(path, is_real=True)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
