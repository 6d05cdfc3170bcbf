"""What stands for a soft prompt in a request: placeholder tokens, a digest and a cache salt."""

import hashlib
import json
from collections.abc import Sequence

# The key in `SamplingParams.extra_args` that tells the worker which rows to copy.
DIGEST_KEY = "adapter_server_soft_prompt"

# Placeholders must be in the vocabulary: the GPU's penalty kernel indexes memory by prompt id.
_SHARED_PLACEHOLDER = 0


def placeholders(count: int, prompt: Sequence[int], repetition_penalty: float) -> list[int]:
    """Token ids for the virtual positions in front of `prompt`.

    One constant lets all requests share cached blocks. But the repetition penalty counts every
    prompt id, so with it on, repeat a token that is penalised anyway.
    """
    return [_SHARED_PLACEHOLDER if repetition_penalty == 1 else prompt[0]] * count


def cache_salt(digest: str | None, client_salt: str | None) -> str:
    """The salt of every request, with a soft prompt or without.

    The prefix cache sees only placeholders, so the salt must tell soft prompts apart. Since no
    client's salt reaches the cache as it was sent, none can pose as an adapter's.
    """
    return hashlib.sha256(json.dumps([digest, client_salt or None]).encode()).hexdigest()
