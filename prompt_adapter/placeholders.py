"""What stands for virtual tokens in a request: placeholder tokens, and a cache salt."""

import hashlib
import json
from collections.abc import Iterable, Sequence

# Placeholders must be in the vocabulary: the GPU's penalty kernel indexes memory by prompt id.
_SHARED_PLACEHOLDER = 0


def placeholders(count: int, prompt: Sequence[int], repetition_penalty: float) -> list[int]:
    """Token ids for the virtual positions in front of `prompt`.

    One constant lets all requests share cached blocks. But the repetition penalty counts every
    prompt id, so with it on, repeat a token that is penalised anyway.
    """
    return [_SHARED_PLACEHOLDER if repetition_penalty == 1 else prompt[0]] * count


def cache_salt(digests: Iterable[str], client_salt: str | None, tenant: str = "") -> str:
    """The salt of every request, with adapters or without.

    The prefix cache sees only placeholders, so the salt must tell adapters apart. Since no
    client's salt reaches the cache as it was sent, none can pose as an adapter's or a tenant's.
    """
    parts = [sorted(digests), client_salt or None, *filter(None, [tenant])]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
