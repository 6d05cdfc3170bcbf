"""Tells whether a flag or a watched folder gives what it gave at the last start.

A new fingerprint overrules what the API has changed since. So a source keeps its fingerprint from
release to release, unless a release reads it as another adapter.
"""

import hashlib
from pathlib import Path

from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.classes import numbered_labels
from adapter_commons.identity.options import Options
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.companions import adapter_files, gathered
from adapter_commons.tokenizer.generation import RULE_KEYS
from adapter_commons.tokenizer.padding import base_pad_token, saved_pad_token


def fingerprint_of(
    source: Path, options: Options, adapter: CanonicalAdapter, base: BaseModel
) -> str:
    """A file that changes nothing, such as a copy of the base model's tokenizer, is left out."""
    own = [part.config for part in adapter.beside if part.kind is Kind.TOKENIZER]
    files = adapter_files(source)
    later = [layout.MLX_WEIGHTS_FILE] if layout.is_mlx(files) else layout.shards_among(files)
    if adapter.chat_templates:
        later += [name for name in layout.SWIFT_FILES if name in files]
    if is_classifier := any(part.classes for part in adapter.stored):
        later += [name for name in layout.VALUE_HEAD_FILES if name in files]
    later += [name for name in layout.SENTENCE_FILES if name in files]
    with gathered(source) as folder:
        text = layout.hash_files(folder) + options.as_text()
        text += layout.hash_files(folder, layout.TOKENIZER_FILES) if own else ""
        text += layout.hash_files(folder, later) if later else ""
        classes = _classes_from_files(adapter, folder, options, base) if is_classifier else ""
    if own and isinstance(settings := own[0]["generation"], dict):
        text += "".join(f" {key}" for key in RULE_KEYS if key in settings)
    if layout.FACTS_FILE in files and adapter.is_text_only:
        text += " text only"
    text += " tower" if adapter.has_tower else ""
    return text + (hashlib.sha256(classes.encode()).hexdigest() if classes else "")


def _classes_from_files(
    adapter: CanonicalAdapter, folder: Path, options: Options, base: BaseModel
) -> str:
    """What the options and the base model's config, or else the tokenizer, do not account for."""
    (classes,) = (part.classes for part in adapter.stored if part.classes)
    names, pad = classes.label_names, classes.pad_token_id
    text = "" if options.label_names or names == numbered_labels(len(names)) else f" {names}"
    text += "" if options.problem_type == classes.problem_type else f" {classes.problem_type}"
    if (usual := base_pad_token(base.checkpoint)) is None and pad is not None:
        usual = saved_pad_token(folder, base.checkpoint)
    return text + ("" if pad in (None, usual) else f" pad {pad}")
