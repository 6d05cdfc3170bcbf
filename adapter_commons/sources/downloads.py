"""Makes a folder here of any source, and tells whether a source has changed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from adapter_commons.errors import AdapterError, OutageError, quote
from adapter_commons.identity.options import Options
from adapter_commons.sources import companions, hub
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.bucket import SCHEME, Bucket
from adapter_commons.sources.marks import folder_mark, mark_of
from adapter_commons.sources.source import (
    BucketSource,
    HubSource,
    Source,
    saved_outside_the_roots,
)

_MAX_SUBFOLDERS = 32
T = TypeVar("T")


def fetch(source: Source, scratch: Path, max_adapter_bytes: int) -> tuple[Path, str]:
    """The folder, and where it came from, as a version records that.

    What is elsewhere goes under `scratch`. Sizes are checked before any download.
    """
    if isinstance(source, HubSource):
        folder, commit = hub.download(source, scratch, max_adapter_bytes)
        place = "/".join(filter(None, (source.repo, source.subfolder)))
        return folder, f"hf://{place}@{commit}" if commit else f"hf://{place}"
    if isinstance(source, Path):
        # A folder's name may hold bytes that a database cannot.
        return source, str(source.absolute()).encode(errors="replace").decode()
    with _reading(source):
        _download(source, scratch, max_adapter_bytes)
    return scratch, source.url


def source_mark(source: Source, options: Options) -> str:
    """Of a source that is elsewhere, it reads only the commit or the files' ETags."""
    if isinstance(source, Path):
        return folder_mark(source, options)
    if isinstance(source, HubSource):
        return mark_of([source.repo, source.subfolder, hub.commit_of(source)], options)
    with _reading(source), TemporaryDirectory() as scratch:
        wanted = _wanted(source, Path(scratch))
    tags = {name: folder.tags[name] for folder, names in wanted.items() for name in names}
    return mark_of([source.url, tags], options)


@contextmanager
def _reading(source: BucketSource) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise AdapterError("its files changed during the download; try again") from error
    except OutageError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        raise AdapterError(
            f"the bucket denies access to {quote(source.url)}; check the URL and the credentials"
        ) from error


class _Folder:
    """The files that a folder of a bucket had when it was first listed."""

    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url)
        self.tags, entries = _listed(self._bucket.tags), _listed(self._bucket.entries)
        self.sizes = {name: size for name, size in entries.items() if size is not None}

    def download(self, names: Iterable[str], scratch: Path) -> None:
        for name in names:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            self._bucket.download(name, scratch / name)

    def check_unchanged(self, names: Iterable[str]) -> None:
        """If a file has changed since the listing, the download might mix two saves."""
        now = _listed(self._bucket.tags)
        if any(now.get(name) != self.tags.get(name) for name in names):
            raise FileNotFoundError


def _listed(listing: Callable[[str], dict[str, T]]) -> dict[str, T]:
    """Lists a folder together with those of its subfolders that are read."""
    found = listing("")
    for inner in found.keys() & {name.partition("/")[0] for name in layout.NESTED_FILES}:
        found |= {f"{inner}/{name}": entry for name, entry in listing(inner).items()}
    return found


def _wanted(source: BucketSource, scratch: Path) -> dict[_Folder, list[str]]:
    """The files to read. The adapter's own folder comes first."""
    subfolder = _locate(Bucket(source.url))
    own = _Folder(f"{source.url}/{subfolder}")
    wanted = {own: companions.read_among(own.sizes)}
    if shared := companions.wanted_from_above(own.sizes):
        above = _Folder(source.url) if subfolder else _save_above(source, shared, scratch)
        if above:
            wanted[above] = [name for name in shared if name in above.sizes]
            companions.check_above(wanted[above], subfolder or source.url.rpartition("/")[2])
    return wanted


def _download(source: BucketSource, scratch: Path, max_adapter_bytes: int) -> None:
    wanted = _wanted(source, scratch)
    for folder, names in wanted.items():
        layout.check_sizes({name: folder.sizes[name] for name in names}, max_adapter_bytes)
    for folder, names in wanted.items():
        folder.download(names, scratch)
    for folder, names in wanted.items():
        folder.check_unchanged(names)
    for name in companions.other_weights(next(iter(wanted)).sizes):
        (scratch / name).touch()


def _save_above(source: BucketSource, shared: list[str], scratch: Path) -> _Folder | None:
    """The folder above `source`, if PEFT or a trainer saved into it and it has any of `shared`."""
    if "/" not in source.url.removeprefix(SCHEME):
        return None
    try:
        above = _Folder(source.url.rpartition("/")[0])
    except OutageError as error:
        # Credentials may be good for the adapter's folder alone.
        if isinstance(error.__cause__, PermissionError):
            return None
        raise
    if not (above.sizes.keys() & shared and above.sizes.keys() & companions.SAVE_MARKS):
        return None
    if source.is_topmost:
        raise saved_outside_the_roots()
    if companions.ARGUMENTS_FILE in above.sizes:
        return above
    if above.sizes[companions.CARD_FILE] > layout.MAX_CONFIG_BYTES:
        return None
    above.download([companions.CARD_FILE], scratch)
    return above if companions.is_peft_card(scratch / companions.CARD_FILE) else None


def _locate(bucket: Bucket) -> str:
    """As for a folder here: the top, or the only subfolder with an adapter."""
    top = bucket.entries()
    if top.keys() & layout.MARKER_FILES:
        return ""
    choices = [name for name, size in top.items() if size is None and name.strip(".")]
    if len(choices) <= _MAX_SUBFOLDERS:
        choices = [name for name in choices if bucket.entries(name).keys() & layout.MARKER_FILES]
    if not choices:
        layout.check_not_whole_model(top)
    return layout.only_subfolder(choices)
