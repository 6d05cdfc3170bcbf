"""Files under an `s3://` URL, through fsspec. The usual `AWS_*` settings say where and as whom."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from adapter_commons.errors import OutageError, RequestError

SCHEME = "s3://"
_CLIENT = {"connect_timeout": 3, "read_timeout": 6, "retries": {"max_attempts": 1}}
# After a failure, calls fail at once for this long, so that a queue of them drains.
_REST_SECONDS = 1


class Bucket:
    """Its methods block. They raise `FileNotFoundError` for what is not there."""

    def __init__(self, url: str) -> None:
        try:
            from s3fs import S3FileSystem
        except ImportError as error:
            raise RequestError(f"{SCHEME} needs s3fs; run: pip install s3fs") from error
        self._root = url.removeprefix(SCHEME).rstrip("/")
        self._files = S3FileSystem(use_listings_cache=False, config_kwargs=_CLIENT)
        self._files.retries = 1
        self._failure: Exception | None = None
        self._rest_until = 0.0

    def entries(self, folder: str = "") -> dict[str, int | None]:
        """The size of each file right under `folder`, and None for each subfolder."""
        found: list[dict[str, Any]] = []
        with suppress(FileNotFoundError), self._calling():
            found = self._files.ls(self._path(folder), detail=True)
        start = f"{self._path(folder)}/"
        return {
            name: entry["size"] if entry["type"] == "file" else None
            for entry in found
            if entry["name"].startswith(start) and (name := entry["name"][len(start) :].strip("/"))
        }

    def read(self, name: str) -> bytes:
        with self._calling():
            return bytes(self._files.cat_file(self._path(name)))

    def write(self, name: str, content: bytes) -> None:
        with self._calling():
            self._files.pipe_file(self._path(name), content)

    def download(self, name: str, file: Path) -> None:
        with self._calling():
            self._files.get_file(self._path(name), str(file))

    def upload(self, file: Path, name: str) -> None:
        """Readers see the old content or all of the new."""
        with self._calling():
            self._files.put_file(str(file), self._path(name))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._calling():
            self._files.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    @contextmanager
    def _calling(self) -> Iterator[None]:
        if time.monotonic() < self._rest_until:
            raise OutageError.of("the bucket") from self._failure
        try:
            yield
        except Exception as error:  # The S3 client's errors share no base class.
            if isinstance(error, FileNotFoundError) or getattr(error, "errno", 0) == errno.ENOSPC:
                raise
            # A refusal is quick, and says nothing about the next call.
            if not isinstance(error, PermissionError):
                self._failure, self._rest_until = error, time.monotonic() + _REST_SECONDS
            raise OutageError.of("the bucket") from error
