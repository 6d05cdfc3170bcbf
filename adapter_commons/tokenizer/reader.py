"""Decides whether an adapter has a tokenizer of its own, and whether that can be honoured."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from adapter_commons.errors import AdapterError, Reasons, quote, quote_some
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources.peft_layout import TOKENIZER_CONFIG_FILE
from adapter_commons.tokenizer import files
from adapter_commons.tokenizer.description import OPTIONS, Description
from adapter_commons.tokenizer.generation import inexact_rules, own_generation
from adapter_commons.tokenizer.loading import describe_base, load
from adapter_commons.tokenizer.stored import as_part

_ROWS_REMEDY = (
    "save a LoRA again from the resized model with save_embedding_layers=True. Add a soft prompt "
    "or a prefix without tokenizer files, since a pair takes the LoRA's"
)


def own_tokenizer(
    folder: Path, base: BaseModel, weights: CanonicalAdapter | None
) -> tuple[CanonicalAdapter | None, list[str]]:
    """A part, if the files differ from the base model's in what they do. Then come warnings.

    `weights` is None if they were refused, and then any number of tokens may have rows.
    """
    size = (
        (max(p.vocabulary for p in weights.stored) or base.vocabulary) if weights else sys.maxsize
    )
    reasons, own, generation = Reasons(), None, None
    warnings: list[str] = []
    with reasons.gathering():
        generation, warnings = own_generation(folder, base.checkpoint, size)
    is_grown = weights is not None and size > base.vocabulary
    with reasons.gathering():
        has_files = bool(files.saved_in(folder))
        if has_files and _is_beyond_reading(folder, base.checkpoint):
            warnings.append("its tokenizer cannot be read here, and is taken for the base model's")
        elif has_files and (found := _read(folder, base.checkpoint, size, warnings)):
            templates = weights.chat_templates.values() if weights else ()
            if not _acts_as_base(found, base.checkpoint, templates):
                own = found
    reasons.raise_any()
    if generation:
        described = (
            (own or describe_base(base.checkpoint)) if "stop_strings" in generation else None
        )
        warnings += inexact_rules(generation, described.special_tokens if described else ())
    if is_grown and not own:
        warnings.append(
            "it adds tokens, but no tokenizer of its own was saved with it, so they have no text; "
            "save the tokenizer into its folder"
        )
    return as_part(own, generation) if own or generation is not None else None, warnings


def _is_beyond_reading(folder: Path, base: Checkpoint) -> bool:
    """Refuses such a tokenizer unless it names the same tokens as the base model's."""
    has_no_vocabulary = not files.has_vocabulary(folder) and describe_base(base) is None
    if not (has_no_vocabulary or files.needs_code(files.read_json(folder / TOKENIZER_CONFIG_FILE))):
        return False
    if _named_tokens(lambda name: files.read_json(folder / name)) <= _named_tokens(base.settings):
        return True
    lack = (
        "has no vocabulary" if has_no_vocabulary else "needs code from its folder, which never runs"
    )
    raise AdapterError(
        f"its tokenizer differs from the base model's and {lack}; save it with a tokenizer.json "
        "and without auto_map, or serve it alone with --tokenizer"
    )


def _named_tokens(read: Callable[[str], dict[str, Any]]) -> set[tuple[str, str]]:
    """The first and last tokens by role, and the added ones by id, wherever they are listed."""
    config, listed = read(TOKENIZER_CONFIG_FILE), read("tokenizer.json").get("added_tokens")
    named = [(key, config[key]) for key in ("eos_token", "bos_token") if config.get(key)]
    named += [(at, token) for token, at in read("added_tokens.json").items()]
    if isinstance(added := config.get("added_tokens_decoder"), dict):
        named += added.items()
    if isinstance(listed, list):
        named += [(str(token.get("id")), token) for token in listed if isinstance(token, dict)]
    return {(str(k), str(v.get("content") if isinstance(v, dict) else v)) for k, v in named}


def encodes_as_base(own: Description, base: Checkpoint) -> bool:
    """Whether it gives every text the same ids, as one does that only has another end token."""
    if (bases := describe_base(base)) is None or own.backend != bases.backend:
        return False
    return own.settings.get("split_special_tokens") == bases.settings.get("split_special_tokens")


def _acts_as_base(own: Description, base: Checkpoint, templates: Iterable[str]) -> bool:
    """Most trainers choose a padding token, which matters only to a template that names it."""
    if (bases := describe_base(base)) is None or own.backend != bases.backend:
        return False
    text = "".join(templates) or str(base.plain_tokenizer.chat_template)
    return not any(
        own.settings.get(name) != bases.settings.get(name)
        for name in {*own.settings, *bases.settings}
        if name in ("eos_token", *OPTIONS) or name in text
    )


def _read(folder: Path, base: Checkpoint, size: int, warnings: list[str]) -> Description | None:
    """`size` token ids have rows. None for a copy of a tokenizer that exists in Python alone."""
    tokenizer, usual, bases = load(folder, base), base.plain_tokenizer, describe_base(base)
    if (own := tokenizer.description) is None:
        traits = (tokenizer.class_name, tokenizer.eos_token, tokenizer.vocabulary)
        if usual and traits == (type(usual).__name__, usual.eos_token, usual.get_vocab()):
            return None
        raise AdapterError(
            "its tokenizer differs from the base model's, and has no form as a tokenizer.json; "
            "serve it alone, with --tokenizer"
        )
    if (tokenizer.eos_token_id or 0) >= size:
        raise AdapterError(
            f"its end token {quote(tokenizer.eos_token)} lies beyond the {size} rows of its model; "
            f"{_ROWS_REMEDY}"
        )
    if bases and own.backend == bases.backend:
        return own
    vocabulary, known = tokenizer.vocabulary, usual.get_vocab() if bases else {}
    config = files.read_json(folder / TOKENIZER_CONFIG_FILE)
    has_ids = "added_tokens_decoder" in config or (folder / "added_tokens.json").is_file()
    if vocabulary.keys() - known.keys() and not (has_ids or files.has_vocabulary(folder)):
        raise AdapterError("its tokenizer has new tokens, but no tokenizer.json; add that file")
    # Some base models have tokens without rows too.
    rowless = [token for token, at in vocabulary.items() if size <= at != known.get(token)]
    if rowless == [tokenizer.pad_token] != [tokenizer.eos_token]:
        warnings.append(f"its padding token {quote(rowless[0])} has no saved row, and is left out")
        return _without_token(own, rowless[0])
    if rowless:
        raise AdapterError(
            f"its tokenizer has {quote_some(rowless)} beyond the {size} rows of its model, and "
            f"rows that were not saved are random; {_ROWS_REMEDY}"
        )
    return own


def _without_token(own: Description, token: str) -> Description:
    from tokenizers import Tokenizer

    backend = json.loads(own.backend)
    backend["added_tokens"] = [each for each in backend["added_tokens"] if each["content"] != token]
    settings = {name: value for name, value in own.settings.items() if value != token}
    return Description(Tokenizer.from_str(json.dumps(backend)).to_str().encode(), settings)
