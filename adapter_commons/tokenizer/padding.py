"""Finds the padding token that an adapter was trained with."""

from pathlib import Path

from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources.peft_layout import TOKENIZER_CONFIG_FILE
from adapter_commons.tokenizer import files
from adapter_commons.tokenizer.loading import load


def base_pad_token(base: Checkpoint) -> int | None:
    named = getattr(base.config and base.config.get_text_config(), "pad_token_id", None)
    return None if named is None else int(named)


def saved_pad_token(folder: Path, base: Checkpoint) -> int | None:
    """None unless a tokenizer that has one was saved into `folder`."""
    if not files.saved_in(folder):
        return None
    config = files.read_json(folder / TOKENIZER_CONFIG_FILE)
    if not files.needs_code(config):
        return load(folder, base).pad_token_id
    # Its code never runs, but its config lists the special tokens by id.
    added, pad = config.get("added_tokens_decoder"), config.get("pad_token")
    for at, entry in added.items() if pad and isinstance(added, dict) else ():
        if at.isdecimal() and isinstance(entry, dict) and entry.get("content") == pad:
            return int(at)
    return None
