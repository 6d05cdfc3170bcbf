"""A tokenizer as the store keeps it: data alone, which no tokenizer class has to interpret."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from adapter_commons.errors import UnavailableError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE

_KEY = "tokenizer.json"
# What changes encoding or parsing, beside the special tokens.
OPTIONS = ("split_special_tokens", "response_template", "response_schema")


@dataclass(frozen=True)
class Description:
    # The JSON of the `tokenizers` library, without padding and truncation.
    backend: bytes
    # The special tokens by name, and `OPTIONS`.
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, tokenizer: Any) -> "Description":
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        options = {name: getattr(tokenizer, name, None) for name in OPTIONS}
        settings = {**tokenizer.special_tokens_map, **options}
        return cls(backend.to_str().encode(), {k: v for k, v in settings.items() if v})

    @cached_property
    def content(self) -> str:
        settings = json.dumps(self.settings, sort_keys=True).encode()
        return hashlib.sha256(self.backend + settings).hexdigest()

    @cached_property
    def special_tokens(self) -> frozenset[str]:
        added = json.loads(self.backend)["added_tokens"]
        return frozenset(token["content"] for token in added if token["special"])

    def build(self, **options: Any) -> Any:
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        backend = Tokenizer.from_buffer(self.backend)
        return PreTrainedTokenizerFast(tokenizer_object=backend, **self.settings, **options)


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
        backend = load_file(self.folder / WEIGHTS_FILE, backend="pread")[_KEY]
        description = Description(backend.numpy().tobytes(), self.settings)
        # The engine builds it for a grammar, perhaps long after its files were verified.
        if description.content != self.content:
            raise UnavailableError("the adapter's tokenizer in the store is damaged; add it again")
        return description.build(**options)


def as_part(own: Description | None, generation: Mapping[str, Any] | None) -> CanonicalAdapter:
    config = {
        "peft_type": "TOKENIZER",
        "content": own and own.content,
        "settings": own.settings if own else {},
        "generation": generation,
    }
    tensors = {_KEY: torch.frombuffer(bytearray(own.backend), dtype=torch.uint8)} if own else {}
    return CanonicalAdapter(Kind.TOKENIZER, "TOKENIZER", config, tensors)
