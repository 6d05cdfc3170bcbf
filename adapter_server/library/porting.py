"""Serves the request objects of vLLM 0.9 as transient adapters with made-up names."""

import hashlib
import uuid
from typing import Any

from adapter_commons.errors import RequestError, naming_adapter, quote
from adapter_commons.sources.source import parse_source
from adapter_server.library.requests import PromptAdapterRequest
from adapter_server.releases.transients import Transients

# This goes into the made-up names, so that no stored adapter can have one of them.
_RUN = uuid.uuid4().hex


async def add_requested(transients: Transients, request: Any) -> str:
    """The name of a `LoRARequest`'s or a `PromptAdapterRequest`'s adapter, added on first use.

    As in vLLM, new files at the same path need a new id.
    """
    is_prompt = isinstance(request, PromptAdapterRequest)
    path = str(request.local_path if is_prompt else request.lora_path)
    identity = f"{_RUN} {request.adapter_id} {path}".encode(errors="replace")
    name = f"request-{hashlib.sha256(identity).hexdigest()[:16]}"
    if name not in transients or getattr(request, "load_inplace", False):
        with naming_adapter(request.name):
            source = parse_source(path)
        await transients.load(name, source, shown_as=request.name)
    adapter = transients[name].shown.adapter
    if is_prompt != bool(adapter.virtual_tokens):
        raise RequestError(
            f"{quote(request.name)} is a {adapter.kind.label}; give it as "
            f"{'lora_request' if is_prompt else 'prompt_adapter_request'}"
        )
    if is_prompt and request.prompt_adapter_num_virtual_tokens != adapter.virtual_tokens:
        raise RequestError(
            f"{quote(request.name)} has {adapter.virtual_tokens} virtual tokens, not "
            f"{request.prompt_adapter_num_virtual_tokens}; correct its PromptAdapterRequest"
        )
    return name
