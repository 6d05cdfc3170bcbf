"""How much more host memory this process and its children may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: the file with the limit, and the counts of what cannot be reclaimed.
_V2 = ("memory.max", ("anon", "shmem"))
_V1 = ("memory.limit_in_bytes", ("total_rss", "total_shmem"))


def free_memory(root: Path = Path("/")) -> int:
    """The page cache counts as free, since a model's download fills a container's to the limit."""
    return max(0, min([int(psutil.virtual_memory().available), *_room_in_cgroups(root)]))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for folder, (limit, held) in _cgroups(root):
        # A cgroup without a limit has no such file, or the word `max` in it.
        with suppress(OSError, ValueError):
            stat = dict(map(str.split, (folder / "memory.stat").read_text().strip().splitlines()))
            yield int((folder / limit).read_text()) - sum(int(stat.get(key, 0)) for key in held)


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, tuple[str, ...]]]]:
    """This process's own, and all above them."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().strip().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                own = Path(path.lstrip("/"))
                for each in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / each, _V1 if controllers else _V2
