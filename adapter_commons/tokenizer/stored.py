"""A tokenizer and its generation settings, as the store keeps them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from adapter_commons.errors import UnavailableError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE
from adapter_commons.tokenizer.description import Description

_KEY = "tokenizer.json"


@dataclass(frozen=True)
class StoredTokenizer:
    """Either half may be missing, and then the base model's applies."""

    folder: Path
    # Equal tokenizers have the same, whatever their generation settings.
    content: str | None
    settings: Mapping[str, Any]
    generation: Mapping[str, Any] | None

    @classmethod
    def open(cls, folder: Path) -> "StoredTokenizer":
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        return cls(folder, config["content"], config["settings"], config["generation"])

    def build(self, **options: Any) -> Any:
        return self.describe().build(**options)

    def describe(self) -> Description:
        backend = load_file(self.folder / WEIGHTS_FILE, backend="pread")[_KEY]
        description = Description(backend.numpy().tobytes(), self.settings)
        # The engine builds it for a grammar, perhaps long after its files were verified.
        if description.content != self.content:
            raise UnavailableError("the adapter's tokenizer in the store is damaged; add it again")
        return description


def as_part(own: Description | None, generation: Mapping[str, Any] | None) -> CanonicalAdapter:
    config = {
        "peft_type": "TOKENIZER",
        "content": own and own.content,
        "settings": own.settings if own else {},
        "generation": generation,
    }
    tensors = {_KEY: torch.frombuffer(bytearray(own.backend), dtype=torch.uint8)} if own else {}
    return CanonicalAdapter(Kind.TOKENIZER, "TOKENIZER", config, tensors)
