"""Keeps one request's grammar from affecting another's, in the engine's process."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any

# vLLM has one thread on a small machine, where one slow grammar would hold up all the others.
_COMPILERS = 8


def separate_grammars(manager: Any) -> None:
    """`manager` is vLLM's `StructuredOutputManager`."""
    if hasattr(manager, "executor"):
        manager.executor = ThreadPoolExecutor(max(_COMPILERS, manager.executor._max_workers))
    if hasattr(manager, "backends"):
        return
    # vLLM 0.32 picks a backend for each request, but then uses the first request's for all.
    by_backend: dict[str, Any] = {}

    def grammar_init(request: Any) -> None:
        if request.structured_output_request is None:
            return
        name = request.sampling_params.structured_outputs._backend
        if name not in by_backend:
            by_backend[name] = copy(manager)
            by_backend[name].backend = None
        type(manager).grammar_init(by_backend[name], request)
        manager.backend = manager.backend or by_backend[name].backend

    manager.grammar_init = grammar_init
