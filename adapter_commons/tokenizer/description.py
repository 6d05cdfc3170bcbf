"""A tokenizer as data alone, which no tokenizer class has to interpret."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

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
