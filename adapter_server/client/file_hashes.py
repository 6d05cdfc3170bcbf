"""Remembers the hashes of large files, so that a second `apply` need not read them again."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from adapter_commons.sources.marks import hash_file

_LEAST_BYTES, _MOST_FILES = 2**16, 50_000
# A file that has changed as lately may change again, and keep its times.
_SETTLED_NS = 3 * 10**9


@contextmanager
def remembered_hashes() -> Iterator[Callable[[Path], str]]:
    """A file counts as unchanged while its inode, its size and its times are."""
    cache = user_cache_path("adapter-server") / "file-hashes.json"
    known: dict[str, list[object]] = {}
    with suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())
    learnt: dict[str, list[object]] = {}

    def hashed(file: Path) -> str:
        stat, path = file.stat(), str(file.absolute())
        stamp = [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        if (found := learnt.get(path) or known.get(path)) and found[1:] == stamp:
            return str(found[0])
        is_settled = max(stamp[2:]) < time.time_ns() - _SETTLED_NS
        content = hash_file(file)
        if is_settled and stat.st_size >= _LEAST_BYTES:
            learnt[path] = [content, *stamp]
        return content

    yield hashed
    # A cache that is cut short does not parse, and is made again.
    with suppress(OSError):
        if learnt:
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_text(json.dumps(dict([*(known | learnt).items()][-_MOST_FILES:])))
