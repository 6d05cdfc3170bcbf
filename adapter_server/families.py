"""Hands an adapter's folder to the family that serves its type."""

import sys
from collections.abc import Callable
from pathlib import Path

from adapter_commons.base_model import BaseModel
from adapter_commons.canonical import CanonicalAdapter
from adapter_commons.chat_template import own_templates
from adapter_commons.errors import AdapterError, quote, reading_source
from adapter_commons.options import NO_OPTIONS, Options
from adapter_commons.peft_folder import PeftConfig, PeftFolder
from adapter_commons.peft_layout import CONFIG_FILE, locate
from lora_bridge import reader as lora
from lora_bridge.config import MERGE_REMEDY
from prompt_adapter import prefix_reader, soft_reader
from prompt_adapter.caikit import read_caikit

_READERS: dict[str, Callable[[PeftFolder, BaseModel, Options], CanonicalAdapter]] = {
    **dict.fromkeys(lora.PEFT_TYPES, lora.read_lora),
    **dict.fromkeys(soft_reader.PEFT_TYPES, soft_reader.read_soft_prompt),
    **dict.fromkeys(prefix_reader.PEFT_TYPES, prefix_reader.read_prefix),
}
# These add layers or route between them, so PEFT cannot merge them either.
_UNMERGEABLE = ("ADAPTION_PROMPT", "XLORA", "POLY")


def read_adapter(
    source: Path, base: BaseModel, max_bytes: int = sys.maxsize, options: Options = NO_OPTIONS
) -> CanonicalAdapter:
    """`source` holds the adapter, or has one subfolder that does."""
    with reading_source():
        path = locate(source)
        if not (path / CONFIG_FILE).is_file():
            return read_caikit(path, base, options, max_bytes)
        folder = PeftFolder.open(path, max_bytes)
        peft_type = folder.config(PeftConfig).peft_type
        if peft_type not in _READERS:
            remedy = "" if peft_type in _UNMERGEABLE else f"{MERGE_REMEDY}, or "
            raise AdapterError(
                f"its peft_type {quote(peft_type)} is not served; {remedy}train it as one of "
                f"{', '.join(_READERS)}"
            )
        adapter = _READERS[peft_type](folder, base, options)
        templates = own_templates(path, base.checkpoint)
    if templates and base.model_type == "gpt_oss":
        raise AdapterError(
            "vLLM renders this model's chats without a template; remove the adapter's"
        )
    return adapter.with_chat_templates(templates)
