"""Finds the padding token that an adapter was trained with."""

from pathlib import Path

from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.tokenizer import files


def saved_pad_token(folder: Path, base: Checkpoint) -> int | None:
    """None unless a tokenizer that has one was saved into `folder`."""
    if not any((folder / name).is_file() for name in files.FILES):
        return None
    token: int | None = files.load(folder, base).pad_token_id
    return token
