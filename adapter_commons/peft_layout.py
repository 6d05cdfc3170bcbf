"""Where PEFT puts an adapter's files. The CLI uses it too, so it imports no torch."""

import hashlib
from pathlib import Path

from adapter_commons.errors import AdapterError, TooLargeError, quote, quote_some

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_WEIGHTS_FILE = "adapter_model.bin"
ADAPTER_FILES = (CONFIG_FILE, WEIGHTS_FILE, PICKLED_WEIGHTS_FILE)
MAX_CONFIG_BYTES = 2**20


def locate(source: Path) -> Path:
    """The folder with the adapter: `source`, or its only subfolder that has one."""
    if not source.is_dir():
        raise AdapterError(
            f"{quote(source.name)} is not a folder; give the folder that holds {CONFIG_FILE}"
        )
    if (source / CONFIG_FILE).is_file():
        return source
    choices = [config.parent for config in source.glob(f"*/{CONFIG_FILE}") if config.is_file()]
    if not choices:
        raise AdapterError(
            f"its folder has no {CONFIG_FILE}; give the folder that PEFT's save_pretrained wrote"
        )
    if len(choices) > 1:
        names = quote_some(choice.name for choice in choices)
        raise AdapterError(f"its folder holds several adapters; give one of the subfolders {names}")
    return choices[0]


def check_size(file_name: str, size: int, max_adapter_bytes: int) -> None:
    if file_name == CONFIG_FILE and size > MAX_CONFIG_BYTES:
        raise TooLargeError(
            f"{CONFIG_FILE} is over the limit of {MAX_CONFIG_BYTES} bytes; use the one PEFT saved"
        )
    if size > max_adapter_bytes:
        raise TooLargeError(
            f"{file_name} takes {size} bytes, over the limit of {max_adapter_bytes}; restart with "
            f"--max-adapter-mib {size // 2**20 + 1}"
        )


def hash_files(folder: Path) -> str:
    """The SHA-256 of the adapter's config, followed by its weights."""
    content = hashlib.sha256()
    for file in (folder / name for name in ADAPTER_FILES):
        if file.is_file():
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: content)
    return content.hexdigest()
