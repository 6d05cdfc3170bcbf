"""Ends a request whose grammar takes too much of the engine's steps.

A trial sees only the first tokens of one answer, and later ones may cost far more. Nothing can
interrupt a library that is computing a mask. So a step's masks are computed in another thread,
and the step goes on without that thread if one mask does not end.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from adapter_server.bridge import messages
from adapter_server.bridge.contract import scheduler as patches
from adapter_server.bridge.grammar_limits import MASK_SECONDS
from adapter_server.bridge.scheduler.grammar_shares import Hold

# A grammar may take this much more than its allowance before its request is ended.
_SPARE_SECONDS = 0.5
# The requests of a tenant share this much of each step, but each gets at least the second figure.
_SHARED_ALLOWANCE, _LEAST_ALLOWANCE = 4 * MASK_SECONDS, 0.002
# A mask is given up after this many looks. Unlike a clock, they pause while the process is frozen.
_LOOKS, _LOOK_SECONDS = 4, 0.25
# While this many given-up masks of a tenant are still being computed, it gets no grammars.
_MOST_GIVEN_UP = 3


class _GivenUp(BaseException):
    """Ends the work of a thread that the step has left behind."""


class _Call:
    def __init__(self, hold: Hold) -> None:
        self.hold, self.thread, self.is_given_up = hold, threading.get_native_id(), False


class Masks:
    """Computes one engine's masks in a thread that a step can leave behind."""

    def __init__(self, manager: Any) -> None:
        """`manager` is vLLM's `StructuredOutputManager`."""
        self._manager, self._lock = manager, threading.Lock()
        self._running: set[_Call] = set()
        self._given_up: frozenset[_Call] = frozenset()
        self._orders: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] | None = None
        patches.STEP_MASKS.around(manager)(self._of_step)

    def has_given_up_on(self, hold: Hold) -> bool:
        if not self._given_up:
            return False
        own = [
            call.hold.cost for call in self._given_up if call.hold.cost.tenant == hold.cost.tenant
        ]
        return len(own) >= _MOST_GIVEN_UP or hold.cost in own

    def call(self, hold: Hold, function: Callable[..., Any], *arguments: Any) -> Any:
        self._running.add(call := _Call(hold))
        try:
            return function(*arguments)
        finally:
            with self._lock:
                self._running.discard(call)
                if call.is_given_up:
                    self._given_up -= {call}
                    raise _GivenUp

    def _of_step(self, compute: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        while True:
            if not self._orders:
                self._orders = SimpleQueue()
                threading.Thread(target=_work, args=(self._orders,), daemon=True).start()
            result: Future[Any] = Future()
            self._orders.put((result, partial(compute, *arguments, **options)))
            if self._comes(result):
                return result.result()
            self._leave_threads()

    def _comes(self, result: Future[Any]) -> bool:
        """False once all threads have been in the same calls for too long."""
        seen, looks = set[_Call](), 0
        while not wait([result], _LOOK_SECONDS).done:
            with self._lock:
                running = self._running.copy()
                seen, looks = running, looks + 1 if running and running == seen else 1
                if looks == _LOOKS:
                    self._give_up(running)
                    return False
        return True

    def _give_up(self, calls: set[_Call]) -> None:
        self._running -= calls
        self._given_up |= calls
        for call in calls:
            call.is_given_up = call.hold.is_ended = True
            if sys.platform == "linux":  # Elsewhere a thread has no priority of its own.
                os.setpriority(os.PRIO_PROCESS, call.thread, 19)
        # A large batch's masks are shared out in this pool, where the rest must not start later.
        if pool := getattr(self._manager, "executor_for_fillmask", None):
            pool.shutdown(wait=False, cancel_futures=True)
            patches.MASK_THREADS.set(self._manager, ThreadPoolExecutor(pool._max_workers))

    def _leave_threads(self) -> None:
        """The threads that were given up will still write into the old tensor."""
        self._orders = None
        patches.MASK_TENSOR.set(self._manager, self._manager._grammar_bitmask.clone())


def _work(orders: SimpleQueue[tuple[Future[Any], Callable[[], Any]]]) -> None:
    while True:
        result, compute = orders.get()
        try:
            result.set_result(compute())
        except _GivenUp:
            return
        except BaseException as error:
            result.set_exception(error)


@StructuredOutputGrammar.register
class Metered:
    """A grammar that accepts no more tokens once it has taken too long."""

    def __init__(self, grammar: Any, hold: Hold, masks: Masks) -> None:
        self._grammar, self._hold, self._masks = grammar, hold, masks
        self._spent, self._spare = 0.0, _SPARE_SECONDS

    def is_terminated(self) -> Any:
        return self._grammar.is_terminated()

    def fill_bitmask(self, bitmask: Any, row: int) -> None:
        if self._is_ended():
            bitmask[row] = -1  # Whatever is sampled is then refused.
        else:
            self._timed(self._grammar.fill_bitmask, bitmask, row)

    def validate_tokens(self, tokens: list[int]) -> Any:
        return [] if self._is_ended() else self._timed(self._grammar.validate_tokens, tokens)

    def rollback(self, count: int) -> None:
        if not self._is_ended():
            self._grammar.rollback(count)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> Any:
        self._settle()
        if not self._is_ended():
            return self._timed(self._grammar.accept_tokens, request_id, tokens)
        if request := self._hold.request():
            request.stop_reason = messages.SLOW_GRAMMAR
        return False

    def _settle(self) -> None:
        """Sets the time that the last token took against its allowance."""
        hold, spent, self._spent = self._hold, self._spent, 0.0
        hold.seconds += (spent - hold.seconds) / 8
        part = _SHARED_ALLOWANCE / max(len(hold.share.holds), 1)
        allowance = min(max(part, _LEAST_ALLOWANCE), MASK_SECONDS)
        self._spare = min(self._spare + allowance - spent, _SPARE_SECONDS)
        hold.is_ended |= self._spare < 0

    def _is_ended(self) -> bool:
        self._hold.is_ended |= self._masks.has_given_up_on(self._hold)
        return self._hold.is_ended

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.thread_time()
        result = self._masks.call(self._hold, function, *arguments)
        self._spent += time.thread_time() - started
        return result
