"""Downloads an adapter's files from the Hugging Face Hub."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfFileMetadata, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError

from adapter_commons import peft_layout as layout
from adapter_commons.errors import AdapterError, RefusalError, quote
from adapter_commons.sources import HubSource


def download(source: HubSource, scratch: Path, max_adapter_bytes: int) -> Path:
    """Returns the adapter's folder under `scratch`. Sizes are checked before any download."""
    try:
        marker, found = _first(source, layout.MARKER_FILES, source.revision)
        # All files come from one commit, even if the branch moves meanwhile.
        commit, files = found.commit_hash, {marker: found}
        if marker == layout.CONFIG_FILE:
            weights = (layout.WEIGHTS_FILE, layout.PICKLED_WEIGHTS_FILE)
            files.update([_first(source, weights, commit)])
            files.update(_present(source, layout.TEMPLATE_FILES, commit))
        else:
            files.update(_present(source, layout.CAIKIT_EXTRAS, commit))
        for name, metadata in files.items():
            layout.check_size(name, metadata.size or 0, max_adapter_bytes)
        for name in files:
            hf_hub_download(
                source.repo, name, subfolder=source.subfolder, revision=commit, local_dir=scratch
            )
    except RefusalError:
        raise
    except Exception as error:  # The Hub client's errors share no base class.
        raise AdapterError(
            f"{quote(source.repo)} is no folder here, and the Hub gives no adapter for it "
            f"({type(error).__name__}); check the id, subfolder and revision, and the server's "
            "network and HF_TOKEN"
        ) from error
    return scratch / (source.subfolder or "")


def _first(
    source: HubSource, names: Iterable[str], revision: str | None
) -> tuple[str, HfFileMetadata]:
    for found in _present(source, names, revision):
        return found
    raise EntryNotFoundError(source.repo)


def _present(
    source: HubSource, names: Iterable[str], revision: str | None
) -> Iterator[tuple[str, HfFileMetadata]]:
    for name in names:
        url = hf_hub_url(source.repo, name, subfolder=source.subfolder, revision=revision)
        with suppress(EntryNotFoundError):
            yield name, get_hf_file_metadata(url)
