"""What stands for a prompt adapter in a request: placeholder tokens, a digest and a cache salt."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from adapter_commons.adapter import Adapter, Kind

# The keys in `SamplingParams.extra_args` that hold a soft prompt's or a prefix's digest and length.
SOFT_PROMPT_KEY = "adapter_server_soft_prompt"
PREFIX_KEY = "adapter_server_prefix"

# Placeholders must be in the vocabulary: the GPU's penalty kernel indexes memory by prompt id.
_SHARED_PLACEHOLDER = 0


@dataclass(frozen=True, slots=True)
class VirtualTokens:
    """The soft prompt or prefix in front of one request."""

    digest: str
    length: int
    key: str = SOFT_PROMPT_KEY

    @classmethod
    def standing_for(cls, adapter: Adapter) -> "VirtualTokens":
        key = PREFIX_KEY if adapter.kind is Kind.PREFIX else SOFT_PROMPT_KEY
        return cls(adapter.digest, adapter.virtual_tokens, key)

    @classmethod
    def of(cls, params: Any, key: str) -> "VirtualTokens | None":
        """What a request's `SamplingParams` carry under `key`."""
        carried = params.extra_args.get(key) if params and params.extra_args else None
        return cls(carried[0], carried[1], key) if carried else None

    def as_extra_args(self) -> dict[str, Any]:
        return {self.key: [self.digest, self.length]}


def placeholders(count: int, prompt: Sequence[int], repetition_penalty: float) -> list[int]:
    """Token ids for the virtual positions in front of `prompt`.

    One constant lets all requests share cached blocks. But the repetition penalty counts every
    prompt id, so with it on, repeat a token that is penalised anyway.
    """
    return [_SHARED_PLACEHOLDER if repetition_penalty == 1 else prompt[0]] * count


def cache_salt(digest: str | None, client_salt: str | None) -> str:
    """The salt of every request, with a prompt adapter or without.

    The prefix cache sees only placeholders, so the salt must tell adapters apart. Since no
    client's salt reaches the cache as it was sent, none can pose as an adapter's.
    """
    return hashlib.sha256(json.dumps([digest, client_salt or None]).encode()).hexdigest()
