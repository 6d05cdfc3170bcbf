"""Hands a PEFT folder to the family that serves its type."""

import sys
from collections.abc import Callable
from pathlib import Path

from adapter_commons.base_model import BaseModel
from adapter_commons.canonical import CanonicalAdapter
from adapter_commons.errors import AdapterError, quote
from adapter_commons.peft_folder import PeftConfig, PeftFolder
from lora_bridge import reader as lora
from prompt_adapter import reader as soft_prompt

_READERS: dict[str, Callable[[PeftFolder, BaseModel], CanonicalAdapter]] = {
    **dict.fromkeys(lora.PEFT_TYPES, lora.read_lora),
    **dict.fromkeys(soft_prompt.PEFT_TYPES, soft_prompt.read_soft_prompt),
}


def read_adapter(source: Path, base: BaseModel, max_bytes: int = sys.maxsize) -> CanonicalAdapter:
    folder = PeftFolder.open(source, max_bytes)
    peft_type = folder.config(PeftConfig).peft_type
    if peft_type not in _READERS:
        raise AdapterError(
            f"its peft_type {quote(peft_type)} is not served; use one of {', '.join(_READERS)}"
        )
    return _READERS[peft_type](folder, base)
