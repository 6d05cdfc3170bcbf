"""Makes the cleaned copy of an adapter's files from which Transformers loads its tokenizer."""

import json
import shutil
from pathlib import Path
from typing import Any

from adapter_commons.errors import AdapterError
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.peft_folder import read_text
from adapter_commons.tokenizer.description import OPTIONS

_FILES = (layout.TOKENIZER_CONFIG_FILE, *layout.VOCABULARY_FILES, *layout.ADDED_TOKEN_FILES)
_CONFIG, _SPECIAL_TOKENS_FILE = layout.TOKENIZER_CONFIG_FILE, layout.ADDED_TOKEN_FILES[0]
# Beside the special tokens. Other keys may name code, or files anywhere on the server.
_KEPT_KEYS = {
    *OPTIONS,
    *("tokenizer_class", "added_tokens_decoder", "backend", "legacy", "errors"),
    *("add_prefix_space", "trim_offsets", "do_lower_case", "fix_mistral_regex"),
}


def read_json(file: Path) -> dict[str, Any]:
    """Empty if the file is not there."""
    try:
        found = json.loads(read_text(file)) if file.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise AdapterError(
            f"{file.name} is not valid JSON ({error}); correct or remove it"
        ) from error
    if not isinstance(found, dict):
        raise AdapterError(f"{file.name} holds no JSON object; correct or remove it")
    return found


def saved_in(folder: Path) -> list[str]:
    """The names of the tokenizer's files that `folder` has."""
    return [name for name in _FILES if (folder / name).is_file()]


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in layout.VOCABULARY_FILES)


def needs_code(config: dict[str, Any]) -> bool:
    import transformers

    return "auto_map" in config and _class_of(config) not in dir(transformers)


def _class_of(config: dict[str, Any]) -> str:
    return str(config.get("tokenizer_class") or "").removesuffix("Fast")


def copy_cleaned(folder: Path, base: Checkpoint, copy: Path) -> dict[str, Any]:
    """Returns the options for `AutoTokenizer`.

    The base model's files stand in for a missing vocabulary, or a missing config.
    """
    config, is_whole = read_json(folder / _CONFIG), has_vocabulary(folder)
    # For some models Transformers overrules the class that their files name, as it did in training.
    names_own_class = _class_of(config) not in ("", _class_of(base.settings(_CONFIG)))
    if not (is_whole and config) and base.plain_tokenizer is not None:
        base.plain_tokenizer.save_pretrained(copy)
        config = read_json(copy / _CONFIG) | config
        for name in layout.VOCABULARY_FILES if is_whole else ():
            (copy / name).unlink(missing_ok=True)
    for name in saved_in(folder):
        _copy(folder / name, copy / name)
    (copy / _CONFIG).write_text(json.dumps(_cleaned(config)))
    return {} if names_own_class or base.config is None else {"config": _bare(base.config)}


def _bare(config: Any) -> Any:
    """Its class and its names choose the tokenizer's class. Other fields would need torch."""
    bare = object.__new__(type(config))
    vars(bare).update({k: v for k, v in vars(config).items() if isinstance(v, str | int | None)})
    return bare


def _copy(file: Path, target: Path) -> None:
    if file.suffix == ".model":
        layout.check_text_size(file.name, file.stat().st_size)
        shutil.copyfile(file, target)
    elif file.name == _SPECIAL_TOKENS_FILE:
        target.write_text(json.dumps(_cleaned(read_json(file))))
    else:
        target.write_text(read_text(file), encoding="utf-8")


def _cleaned(config: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in config.items() if k in _KEPT_KEYS or k.endswith(("_token", "_tokens"))}
