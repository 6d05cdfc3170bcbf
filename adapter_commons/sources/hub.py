"""Downloads an adapter's files from the Hugging Face Hub, or takes them from its cache."""

import errno
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError

from adapter_commons.errors import AdapterError, OutageError, quote, writing_to_disk
from adapter_commons.sources import companions
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.source import HubSource

logger = logging.getLogger(__name__)
ResultT = TypeVar("ResultT")

# In seconds, before each further try.
_PAUSES = (0.5, 1, 2)
_MAX_SHARDS = 256
_MISTAKES = (400, 401, 403, 404, 410, 451)


def download(source: HubSource, scratch: Path, max_adapter_bytes: int) -> tuple[Path, str | None]:
    """Returns the adapter's folder under `scratch`, and the commit that it came from."""
    files = _open(source)
    folder, others = scratch / (source.subfolder or ""), dict[str, int]()
    if not (sizes := _first(files, layout.MARKER_FILES)):
        layout.check_not_whole_model(_first(files, layout.WHOLE_MODEL_FILES))
        raise files.lacking(f"no {layout.CONFIG_FILE}")
    if layout.CONFIG_FILE in sizes:
        sizes |= _weights(files, folder, scratch)
        # Each file takes a request, and two of sentence-transformers' tell whether it has others.
        marks, later = layout.SENTENCE_FILES[:2], layout.SENTENCE_FILES[2:]
        usual = (name for name in layout.COMPANION_FILES if name not in later)
        sizes |= _sizes(files, (*usual, layout.PICKLED_VALUE_HEAD_FILE))
        sizes |= _sizes(files, later if sizes.keys() & marks else ())
        others = _sizes(files, companions.USUAL_OTHER_WEIGHTS)
    else:
        sizes |= _sizes(files, layout.CAIKIT_EXTRAS)
    sizes = {name: sizes[name] for name in companions.read_among(sizes)}
    layout.check_sizes(sizes, max_adapter_bytes)
    with writing_to_disk():
        files.fetch(sizes, scratch)
        for name in others:
            (folder / name).touch()
        if source.subfolder:
            shared = companions.wanted_from_above(sizes | _first(files, companions.SAVE_MARKS))
            _fetch_from_above(replace(source, revision=files.revision), shared, scratch)
    return folder, files.revision


def commit_of(source: HubSource) -> str | None:
    """The one that a download would take now."""
    if re.fullmatch("[0-9a-f]{40}", source.revision or ""):
        return source.revision
    if not _first(files := _open(source), layout.MARKER_FILES):
        raise files.lacking(f"no {layout.CONFIG_FILE}")
    return files.revision


def _open(source: HubSource) -> "_Remote | _Cached":
    return _Cached(source) if constants.HF_HUB_OFFLINE else _Remote(source)


def _weights(files: "_Remote | _Cached", folder: Path, scratch: Path) -> dict[str, int]:
    of_peft = (layout.WEIGHTS_FILE, layout.PICKLED_WEIGHTS_FILE, layout.SHARD_INDEX_FILE)
    found = _first(files, (*of_peft, layout.MLX_WEIGHTS_FILE))
    if not found:
        raise files.lacking(f"no {layout.WEIGHTS_FILE}")
    if (size := found.get(layout.SHARD_INDEX_FILE)) is None:
        return found
    if size > layout.MAX_CONFIG_BYTES:
        raise AdapterError(f"its {layout.SHARD_INDEX_FILE} is too long; save it without shards")
    with writing_to_disk():
        files.fetch(found, scratch)
    index = (folder / layout.SHARD_INDEX_FILE).read_text(errors="replace")
    return _sizes(files, sorted({match[0] for match in layout.SHARD.finditer(index)})[:_MAX_SHARDS])


def _fetch_from_above(source: HubSource, shared: list[str], scratch: Path) -> None:
    """Moves those of `shared` that the folder above has into the adapter's, if it is a save."""
    assert source.subfolder
    parent = source.subfolder.rpartition("/")[0]
    files, above = _open(replace(source, subfolder=parent or None)), scratch / parent
    if not (marks := _sizes(files, companions.SAVE_MARKS if shared else ())):
        return
    if companions.ARGUMENTS_FILE not in marks:
        if marks[companions.CARD_FILE] <= layout.MAX_CONFIG_BYTES:
            files.fetch(marks, scratch)
        if not companions.is_peft_card(above / companions.CARD_FILE):
            return
    companions.check_above(sizes := _sizes(files, shared), source.subfolder)
    layout.check_sizes(sizes, layout.MAX_CONFIG_BYTES)
    files.fetch(sizes, scratch)
    for name in sizes:
        (scratch / source.subfolder / name).parent.mkdir(exist_ok=True)
        (above / name).rename(scratch / source.subfolder / name)


class _Remote:
    def __init__(self, source: HubSource) -> None:
        self._source, self.revision = source, source.revision

    def size(self, name: str) -> int | None:
        repo, subfolder = self._source.repo, self._source.subfolder
        found = self._ask(
            lambda: get_hf_file_metadata(
                hf_hub_url(repo, name, subfolder=subfolder, revision=self.revision)
            )
        )
        if found is None:
            return None
        # All files come from one commit, even if the branch moves meanwhile.
        self.revision = found.commit_hash
        return found.size or 0

    def fetch(self, names: Iterable[str], scratch: Path) -> None:
        where = {"subfolder": self._source.subfolder, "revision": self.revision}
        for name in names:
            self._ask(partial(hf_hub_download, self._source.repo, name, local_dir=scratch, **where))

    def lacking(self, cause: str) -> Exception:
        return AdapterError(
            f"{quote(self._source.repo)} is no folder here, and the Hub gives no adapter for it "
            f"({cause}); check the id, subfolder and revision, and the server's HF_TOKEN"
        )

    def _ask(self, call: Callable[[], ResultT]) -> ResultT | None:
        """None if the repository lacks the file."""
        pauses = list(_PAUSES)
        while True:
            try:
                return call()
            except Exception as error:  # The Hub client's errors share no base class.
                # The client raises this kind when it cannot reach the Hub.
                is_local = isinstance(error, LocalEntryNotFoundError)
                if isinstance(error, EntryNotFoundError) and not is_local:
                    return None
                status = getattr(getattr(error, "response", None), "status_code", None)
                if status in _MISTAKES or isinstance(error, HFValidationError):
                    raise self.lacking(type(error).__name__) from error
                if getattr(error, "errno", None) == errno.ENOSPC:
                    raise
                if not pauses:
                    raise OutageError(
                        f"the Hub is unavailable ({status or type(error).__name__}), so "
                        f"{quote(self._source.repo)} cannot be fetched; try again shortly"
                    ) from error
            time.sleep(pauses.pop(0))


class _Cached:
    """With `HF_HUB_OFFLINE`, an adapter is what the cache has of it, as it is for PEFT."""

    def __init__(self, source: HubSource) -> None:
        self._source, self.revision = source, source.revision
        self._files: dict[str, Path] = {}

    def size(self, name: str) -> int | None:
        path, source = str(Path(self._source.subfolder or "", name)), self._source
        try:
            found = try_to_load_from_cache(source.repo, path, revision=source.revision)
        except HFValidationError as error:
            raise AdapterError(f"{quote(source.repo)} is no valid Hub id; correct it") from error
        if not isinstance(found, str):
            return None
        self._files[name] = Path(found)
        # The cache has a folder for each commit.
        self.revision = self._files[name].parents[path.count("/")].name
        return self._files[name].stat().st_size

    def fetch(self, names: Iterable[str], scratch: Path) -> None:
        line = "HF_HUB_OFFLINE is set, so %s is only what the Hub's cache has of it: %s"
        logger.warning(line, quote(self._source.repo), ", ".join(names))
        for name in names:
            copy = scratch / (self._source.subfolder or "") / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._files[name], copy)

    def lacking(self, cause: str) -> Exception:
        return OutageError(
            f"HF_HUB_OFFLINE is set, and the Hub's cache lacks {quote(self._source.repo)} "
            f"({cause}); fetch it with `hf download`, or unset the variable"
        )


def _sizes(files: _Remote | _Cached, names: Iterable[str]) -> dict[str, int]:
    return {name: size for name in names if (size := files.size(name)) is not None}


def _first(files: _Remote | _Cached, names: Iterable[str]) -> dict[str, int]:
    """Empty if it has none of them."""
    return next(filter(None, (_sizes(files, [name]) for name in names)), {})
