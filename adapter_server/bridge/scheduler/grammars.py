"""Keeps one request's grammar from affecting another's, in the engine's process."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any

from adapter_server.bridge.contract import scheduler as patches

_COMPILERS = 8


def separate_grammars(manager: Any) -> None:
    """`manager` is vLLM's `StructuredOutputManager`."""
    if hasattr(manager, "executor"):  # It has none without a tokenizer.
        threads = max(_COMPILERS, manager.executor._max_workers)
        patches.GRAMMAR_THREADS.set(manager, ThreadPoolExecutor(threads))
    if not patches.GRAMMAR_BACKEND.applies:
        return
    by_backend: dict[str, Any] = {}

    @patches.GRAMMAR_BACKEND.around(manager)
    def grammar_init(_: Any, request: Any) -> None:
        if request.structured_output_request is None:
            return
        name = request.sampling_params.structured_outputs._backend
        if name not in by_backend:
            by_backend[name] = copy(manager)
            by_backend[name].backend = None
        type(manager).grammar_init(by_backend[name], request)
        manager.backend = manager.backend or by_backend[name].backend
