"""Compiles each grammar for its request's tokenizer and backend, in the engine's process."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from vllm.tokenizers.hf import get_cached_tokenizer

from adapter_commons.tokenizer.stored import StoredTokenizer
from adapter_server.bridge.contract import scheduler as patches
from adapter_server.bridge.messages import TOKENIZER_KEY

_COMPILERS = 8
# Each keeps a cache of compiled grammars.
_OWN_TOKENIZERS = 4


def separate_grammars(manager: Any) -> None:
    """`manager` is vLLM's `StructuredOutputManager`."""
    if hasattr(manager, "executor"):  # It has none without a tokenizer.
        threads = max(_COMPILERS, manager.executor._max_workers)
        patches.GRAMMAR_THREADS.set(manager, ThreadPoolExecutor(threads))
        _Grammars(manager)


class _Grammars:
    """Each tokenizer and backend gets a copy of the manager."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._lock = manager, threading.Lock()
        self._base = self._copy(manager.tokenizer)
        self._of_base: dict[str, Any] = {}
        self._own: LRUCache[tuple[str | None, str], Any] = LRUCache(_OWN_TOKENIZERS)
        patches.GRAMMAR_INIT.set(manager, self._start)
        patches.REASONER.set(manager, lambda request: request.structured_output_request.reasoner)

    def _start(self, request: Any) -> None:
        """A failure on the way ends only this request."""
        if request.structured_output_request is not None:
            compiling = self._manager.executor.submit(self._compile, request)
            request.structured_output_request.grammar = compiling

    def _compile(self, request: Any) -> Any:
        params, shadow = request.sampling_params, copy(request)
        shadow.structured_output_request = result = copy(request.structured_output_request)
        manager = self._manager_for(params)
        type(manager).grammar_init(manager, shadow)
        request.structured_output_request.reasoner = type(manager)._get_reasoner(manager, shadow)
        if patches.ONE_BACKEND.applies:
            self._manager.backend = self._manager.backend or manager.backend
        return result._grammar.result() if isinstance(result._grammar, Future) else result._grammar

    def _manager_for(self, params: Any) -> Any:
        backend, folder = (
            params.structured_outputs._backend,
            (params.extra_args or {}).get(TOKENIZER_KEY),
        )
        if not folder:
            return self._of_base.setdefault(backend, _without_backend(self._base))
        stored = StoredTokenizer.open(Path(folder))
        with self._lock:
            if (key := (stored.content, backend)) not in self._own:
                self._own[key] = self._copy(get_cached_tokenizer(stored.build()))
            return self._own[key]

    def _copy(self, tokenizer: Any) -> Any:
        manager = _without_backend(self._manager)
        manager.tokenizer, manager._use_async_grammar_compilation = tokenizer, False
        try:
            if manager.reasoner_cls:
                manager.reasoner_cls(tokenizer=tokenizer)
        except Exception:  # It lacks the parser's tokens. Each parser says so in its own way.
            manager.reasoner_cls = None
        return manager


def _without_backend(manager: Any) -> Any:
    manager = copy(manager)
    manager.backend, manager.backends = None, {}
    return manager
