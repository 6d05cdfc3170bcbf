"""The list of the kinds of adapter, and what is asked of whichever kind an adapter has."""

import sys
from pathlib import Path

from adapter_commons.admission.limits import Limits
from adapter_commons.errors import AdapterError, quote, reading_source
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.options import NO_OPTIONS, Options
from adapter_commons.kind import Sized
from adapter_commons.sources.peft_folder import PeftConfig, PeftFolder
from adapter_commons.sources.peft_layout import CONFIG_FILE, locate
from adapter_commons.templates.chat_template import own_templates
from lora_bridge.config import MERGE_REMEDY
from lora_bridge.lora.kind import Loras
from lora_bridge.table.kind import EmbeddingTables
from prompt_adapter.prefix.kind import Prefixes
from prompt_adapter.soft.caikit import read_caikit
from prompt_adapter.soft.kind import SoftPrompts

KINDS = {kind.name: kind for kind in (Loras(), SoftPrompts(), EmbeddingTables(), Prefixes())}
_READERS = {name: read for kind in KINDS.values() for name, read in kind.readers.items()}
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


def check_room(adapter: Sized, limits: Limits) -> None:
    """Raises `AdapterError` unless an engine with `limits` has room for all its parts."""
    for part in adapter.stored:
        room = limits.rooms[part.kind]
        if room.off:
            raise AdapterError(room.off)
        KINDS[part.kind].check_room(part, room)
