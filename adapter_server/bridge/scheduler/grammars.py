"""Compiles each grammar for its request's tokenizer and backend, in the engine's process."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any
from weakref import ref

from cachetools import LRUCache
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.v1.structured_output import backend_outlines

from adapter_commons.admission.threads import FairThreads
from adapter_commons.tokenizer.stored import StoredTokenizer
from adapter_server.bridge.contract import scheduler as patches
from adapter_server.bridge.grammar_limits import GRAMMAR_BYTES, GrammarCost
from adapter_server.bridge.messages import GRAMMAR_KEY, TOKENIZER_KEY
from adapter_server.bridge.scheduler.grammar_shares import GrammarShares, Hold
from adapter_server.bridge.scheduler.masks import Masks, Metered

_COMPILERS = 8
# Each keeps a cache of compiled grammars.
_OWN_TOKENIZERS = 4
# The size of the grammar that this thread compiles.
_size: ContextVar[int] = ContextVar("size")


def separate_grammars(manager: Any) -> None:
    """`manager` is vLLM's `StructuredOutputManager`."""
    if hasattr(manager, "executor"):  # It has none without a tokenizer.
        os.environ.setdefault("VLLM_XGRAMMAR_CACHE_MB", str(GRAMMAR_BYTES // 2**20))
        patches.OUTLINES_CACHE.around(backend_outlines)(_bounded_in_bytes)
        _Grammars(manager)


def _bounded_in_bytes(make_cache: Callable[[], Any]) -> Any:
    """The operator may have asked for a cache on disk instead."""
    cache = make_cache()
    return LRUCache(GRAMMAR_BYTES, lambda _: _size.get()) if isinstance(cache, LRUCache) else cache


class _Pending(Future[Any]):
    """Tries to start whenever the scheduler asks whether it is done, which is in each step."""

    def __init__(self, start: Callable[[], Future[Any] | None]) -> None:
        super().__init__()
        self._start = start
        self._started: Future[Any] | None = None
        self.done()

    def done(self) -> bool:
        try:
            self._started = self._started or self._start()
        except Exception as error:  # It must not reach the step.
            self._started = Future()
            self._started.set_exception(error)
        return bool(self._started and self._started.done())

    def result(self, timeout: float | None = None) -> Any:
        assert self._started
        return self._started.result(timeout)


class _Grammars:
    """Each tokenizer and backend gets a copy of the manager."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._lock = manager, threading.Lock()
        self._threads, self._shares = FairThreads(_COMPILERS, "grammar"), GrammarShares()
        self._masks = Masks(manager)
        self._base = self._copy(manager.tokenizer)
        self._of_base: dict[str, Any] = {}
        self._own: LRUCache[tuple[str | None, str], Any] = LRUCache(_OWN_TOKENIZERS)
        patches.GRAMMAR_INIT.set(manager, self._start)
        patches.REASONER.set(manager, lambda request: request.structured_output_request.reasoner)

    def _start(self, request: Any) -> None:
        """A failure on the way ends only this request."""
        if request.structured_output_request is not None:
            request.structured_output_request.grammar = _Pending(partial(self._admit, ref(request)))

    def _admit(self, waiting: "ref[Any]") -> Future[Any] | None:
        """Starts to compile it, if its tenant's share has room."""
        request: Any = waiting()
        params = request.sampling_params
        cost = GrammarCost(*params.extra_args[GRAMMAR_KEY])
        # llguidance compiles a grammar anew for each sequence.
        is_cached = params.structured_outputs._backend != "guidance"
        if not (hold := self._shares.take(request, cost, is_cached=is_cached)):
            return None
        queue = cost.tenant, cost.compiles_slowly
        return self._threads.submit(queue, partial(self._compile, request, hold))

    def _compile(self, request: Any, hold: Hold) -> Metered | None:
        if request.is_finished():  # Its client has left meanwhile.
            return None
        _size.set(hold.compiled.size)
        params, shadow = request.sampling_params, copy(request)
        shadow.structured_output_request = result = copy(request.structured_output_request)
        manager = self._manager_for(params)
        type(manager).grammar_init(manager, shadow)
        request.structured_output_request.reasoner = type(manager)._get_reasoner(manager, shadow)
        if patches.ONE_BACKEND.applies:
            self._manager.backend = self._manager.backend or manager.backend
        grammar = result._grammar
        compiled = grammar.result() if isinstance(grammar, Future) else grammar
        return Metered(compiled, hold, self._masks)

    def _manager_for(self, params: Any) -> Any:
        backend = params.structured_outputs._backend
        if not (folder := params.extra_args.get(TOKENIZER_KEY)):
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
