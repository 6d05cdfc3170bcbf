"""Makes a folder here of any source."""

from pathlib import Path

from adapter_commons.errors import AdapterError, OutageError, quote
from adapter_commons.sources import hub
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.bucket import Bucket
from adapter_commons.sources.source import BucketSource, HubSource, Source

_MAX_SUBFOLDERS = 32


def as_folder(source: Source, scratch: Path, max_adapter_bytes: int) -> Path:
    return fetch(source, scratch, max_adapter_bytes)[0]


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
    try:
        _download(source, scratch, max_adapter_bytes)
    except FileNotFoundError as error:
        raise AdapterError("its files changed during the download; try again") from error
    except OutageError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        raise AdapterError(
            f"the bucket denies access to {quote(source.url)}; check the URL and the credentials"
        ) from error
    return scratch, source.url


def _download(source: BucketSource, scratch: Path, max_adapter_bytes: int) -> None:
    bucket = Bucket(source.url)
    folder = _locate(bucket)
    tags, sizes = bucket.tags(folder), bucket.entries(folder)
    layout.check_not_mlx(sizes)
    if (templates := layout.TOOL_TEMPLATE_FILE.partition("/")[0]) in sizes:
        inner = bucket.entries(folder + templates)
        sizes |= {f"{templates}/{name}": size for name, size in inner.items()}
    if layout.WEIGHTS_FILE in sizes:
        sizes.pop(layout.PICKLED_WEIGHTS_FILE, None)
    wanted = {name: size for name in layout.ADAPTER_FILES if (size := sizes.get(name)) is not None}
    for name, size in wanted.items():
        layout.check_size(name, size, max_adapter_bytes)
    for name in wanted:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        bucket.download(folder + name, scratch / name)
    # Or the files, or the parts of one, might come from two saves.
    now = bucket.tags(folder)
    if any(now.get(name) != tags.get(name) for name in wanted):
        raise FileNotFoundError


def _locate(bucket: Bucket) -> str:
    """As for a folder here: the top, or the only subfolder with an adapter."""
    top = bucket.entries()
    if top.keys() & layout.MARKER_FILES:
        return ""
    choices = [name for name, size in top.items() if size is None and name.strip(".")]
    if len(choices) <= _MAX_SUBFOLDERS:
        choices = [name for name in choices if bucket.entries(name).keys() & layout.MARKER_FILES]
    return f"{layout.only_subfolder(choices)}/"
