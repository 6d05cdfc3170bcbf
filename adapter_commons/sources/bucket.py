"""Files under an `s3://` URL, through fsspec. The usual `AWS_*` settings say where and as whom."""

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from adapter_commons.errors import OutageError, RequestError

SCHEME = "s3://"
_CLIENT = {"connect_timeout": 3, "read_timeout": 6, "retries": {"total_max_attempts": 1}}
# s3fs resumes a broken read, and repeats a request after a timeout or a `SlowDown`.
_TRIES = 3
# In seconds, before each repeat of a whole call that failed in another way.
_PAUSES = (0.2, 0.8)
# The client has no time limit while it sends. The second figure is in bytes per second.
_UPLOAD_SECONDS, _SLOWEST_UPLOAD = 30, 2**17
# When the bucket does not answer, calls fail at once for this long, so that a queue of them drains.
_REST_SECONDS = 1


class Bucket:
    """Its methods block. They raise `FileNotFoundError` for what is not there."""

    def __init__(self, url: str) -> None:
        try:
            from botocore import exceptions
            from s3fs import S3FileSystem
        except ImportError as error:
            raise RequestError(f"{SCHEME} needs s3fs; run: pip install s3fs") from error
        self._root = url.removeprefix(SCHEME).rstrip("/")
        self._files = S3FileSystem(use_listings_cache=False, config_kwargs=_CLIENT)
        self._files.retries = _TRIES
        self._silences = (exceptions.ConnectionError, exceptions.ReadTimeoutError, TimeoutError)
        self._failure: Exception | None = None
        self._rest_until = 0.0

    def entries(self, folder: str = "") -> dict[str, int | None]:
        """The size of each file right under `folder`, and None for each subfolder."""
        return {
            name: entry["size"] if entry["type"] == "file" else None
            for name, entry in self._listing(folder).items()
        }

    def tags(self, folder: str = "") -> dict[str, str | None]:
        """The ETag of each file right under `folder`. It changes with the file."""
        return {name: entry.get("ETag") for name, entry in self._listing(folder).items()}

    def read(self, name: str) -> bytes:
        return bytes(self._call(self._files.cat_file, self._path(name)))

    def write(self, name: str, content: bytes) -> None:
        self._call(self._files.pipe_file, self._path(name), content)

    def download(self, name: str, file: Path) -> None:
        """A read that breaks off is resumed, so the caller checks that the file did not change."""
        self._call(self._files.get_file, self._path(name), str(file))

    def upload(self, file: Path, name: str) -> None:
        """Readers see the old content or all of the new."""
        seconds = _UPLOAD_SECONDS + file.stat().st_size / _SLOWEST_UPLOAD
        self._call(partial(self._files.put_file, timeout=seconds), str(file), self._path(name))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(self._files.rm_file, self._path(name))

    def _listing(self, folder: str) -> dict[str, dict[str, Any]]:
        found: list[dict[str, Any]] = []
        with suppress(FileNotFoundError):
            found = self._call(partial(self._files.ls, detail=True), self._path(folder))
        start = f"{self._path(folder)}/"
        return {
            name: entry
            for entry in found
            if entry["name"].startswith(start) and (name := entry["name"][len(start) :].strip("/"))
        }

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        pauses = list(_PAUSES)
        while time.monotonic() >= self._rest_until:
            try:
                return method(*arguments)
            except Exception as error:  # The S3 client's errors share no base class.
                is_full = getattr(error, "errno", 0) == errno.ENOSPC
                if isinstance(error, FileNotFoundError) or is_full:
                    raise
                # Any other failure may be one key's, and says nothing about the next call.
                if is_down := isinstance(error, self._silences):
                    self._failure, self._rest_until = error, time.monotonic() + _REST_SECONDS
                if is_down or isinstance(error, PermissionError) or not pauses:
                    raise OutageError.of("the bucket") from error
            time.sleep(pauses.pop(0))
        raise OutageError.of("the bucket") from self._failure
