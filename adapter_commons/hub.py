"""Downloads an adapter's two files from the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfFileMetadata, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError

from adapter_commons.errors import AdapterError, RefusalError, quote
from adapter_commons.peft_layout import (
    CONFIG_FILE,
    PICKLED_WEIGHTS_FILE,
    WEIGHTS_FILE,
    check_size,
)
from adapter_commons.sources import HubSource


def download(source: HubSource, scratch: Path, max_adapter_bytes: int) -> Path:
    """Returns the adapter's folder under `scratch`. Sizes are checked before any download."""
    try:
        config = _look_up(source, CONFIG_FILE, source.revision)
        # Both files come from one commit, even if the branch moves meanwhile.
        commit = config.commit_hash
        try:
            weights = {WEIGHTS_FILE: _look_up(source, WEIGHTS_FILE, commit)}
        except EntryNotFoundError:
            weights = {PICKLED_WEIGHTS_FILE: _look_up(source, PICKLED_WEIGHTS_FILE, commit)}
        files = {CONFIG_FILE: config, **weights}
        for name, metadata in files.items():
            check_size(name, metadata.size or 0, max_adapter_bytes)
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


def _look_up(source: HubSource, name: str, revision: str | None) -> HfFileMetadata:
    url = hf_hub_url(source.repo, name, subfolder=source.subfolder, revision=revision)
    return get_hf_file_metadata(url)
