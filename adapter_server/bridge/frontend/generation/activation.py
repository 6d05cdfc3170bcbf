"""Decides from which token on a prompt gets its activated LoRA."""

from typing import Any

from adapter_commons.identity.adapter import Selection
from adapter_server.serving.lease import Lease

# Stands at a position that came as an embedding. No invocation has it.
_NO_ID = -1


def selection_for(prompt: dict[str, Any], lease: Lease) -> Selection:
    """`prompt` is as vLLM has rendered it."""
    if not lease.selection.invocation:
        return lease.selection
    ids = prompt.get("prompt_token_ids") or []
    if prompt["type"] == "embeds":
        is_token = prompt.get("is_token_ids") or []
        ids = [id if real else _NO_ID for id, real in zip(ids, is_token, strict=False)]
    return lease.selection_for(ids)
