"""Finds the missing, damaged and orphaned files of a store that may be in use."""

import math
import time
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from adapter_commons.catalog import snapshots
from adapter_commons.store.folder import StoreFolder
from adapter_commons.store.packed import packed_copies
from adapter_commons.upkeep.reports import Finding, StoreCheck

# A server collects the files of a removed version within this time.
SETTLING_SECONDS = 3
_FROM_A_BACKUP = (
    "put its files back with `adapter-server restore BACKUP --mend --store ...`. Without a backup, "
    "add the same adapter again under any name, or remove those versions"
)
_MASKED = (
    "a packed copy still answers for it, but no export, backup or other machine can use that; "
)


def check_store(
    folder: StoreFolder,
    after: str = "",
    seconds: float = math.inf,
    track: Callable[[list[str]], Iterable[str]] = iter,
) -> StoreCheck:
    """It stops after about `seconds`, and the result says where to go on."""
    if not after and (faults := folder.catalog.database.faults()):
        remedy = f"SQLite says {faults[0]!r}; restore a backup into a new --store"
        broken = Finding(kind="damaged", path="catalog.sqlite", remedy=remedy)
        return StoreCheck(checked=0, findings=[broken])
    uses = snapshots.uses(folder.catalog.database)
    digests, findings, deadline = sorted(uses), list[Finding](), time.monotonic() + seconds
    rest = digests[bisect(digests, after) :]
    for count, digest in enumerate(track(rest), 1):
        findings += _of_adapter(folder, digest, sorted(uses[digest]))
        if time.monotonic() > deadline:
            return StoreCheck(checked=count, findings=findings, next=digest)
    if strays := folder.strays(uses.keys()):
        time.sleep(SETTLING_SECONDS)
        strays &= folder.strays(uses.keys())
    remedy = "no version needs it; delete it"
    findings += (Finding(kind="orphaned", path=path, remedy=remedy) for path in sorted(strays))
    return StoreCheck(checked=len(rest), findings=findings)


def _of_adapter(folder: StoreFolder, digest: str, versions: list[str]) -> Iterator[Finding]:
    """A version that was removed meanwhile is no finding."""
    with folder.originals(digest) as (_, fault):
        copies = packed_copies(folder.store.path(digest))
    # Its files may also have been collected and then added again.
    if fault and folder.catalog.is_referenced(digest):
        with folder.originals(digest) as (_, fault):
            remedy = _MASKED * any(copies.values()) + _FROM_A_BACKUP
        if fault:
            yield Finding(kind=fault, path=folder.place(digest), versions=versions, remedy=remedy)
    for file in (file for file, is_intact in copies.items() if not is_intact):
        remedy = "the server does not use a damaged packed copy, and makes it again; delete it"
        yield Finding(kind="damaged", path=_shown(file, folder), versions=versions, remedy=remedy)


def _shown(file: Path, folder: StoreFolder) -> str:
    """A cache is no part of the bucket, so its files have their whole path."""
    is_cache = folder.place(file.parent.name) != f"adapters/{file.parent.name}"
    return str(file if is_cache else file.relative_to(folder.path))
