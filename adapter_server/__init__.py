"""Many PEFT adapters on one vLLM base model, behind one OpenAI endpoint or in Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from adapter_commons.errors import RefusalError
from adapter_server.library.requests import PromptAdapterRequest

if TYPE_CHECKING:
    from adapter_server.client.api import UnreachableError
    from adapter_server.client.client import Client
    from adapter_server.library.llm import LLM, LoRARequest, SamplingParams

__all__ = [
    "LLM",
    "Client",
    "LoRARequest",
    "PromptAdapterRequest",
    "RefusalError",
    "SamplingParams",
    "UnreachableError",
]
_WITHOUT_VLLM = {"Client": "client.client", "UnreachableError": "client.api"}


def __getattr__(name: str) -> Any:
    """vLLM takes seconds to import, so the names that need it wait for their first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _WITHOUT_VLLM:
        return getattr(import_module(f"adapter_server.{_WITHOUT_VLLM[name]}"), name)
    import_module("adapter_server.bridge.importing").import_vllm()
    return getattr(import_module("adapter_server.library.llm"), name)
