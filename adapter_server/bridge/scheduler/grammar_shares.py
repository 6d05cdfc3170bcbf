"""Bounds what one tenant's grammars hold of the engine's memory, and take of each of its steps."""

import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from adapter_server.bridge.grammar_limits import GRAMMAR_BYTES, MASK_SECONDS, GrammarCost

_RECOUNT_SECONDS = 0.005


@dataclass(eq=False)
class _Compiled:
    """One copy of a compiled grammar, which several requests may use."""

    size: int


@dataclass
class Hold:
    """A request's part of its tenant's share, until the request has finished."""

    request: "weakref.ref[Any]"
    share: "_Share"
    cost: GrammarCost
    compiled: _Compiled
    # For one token: first as the trial found it, and then as the engine does.
    seconds: float
    # Whether its grammar has taken too long.
    is_ended: bool = False


class _Share:
    def __init__(self) -> None:
        self.holds: list[Hold] = []
        self.copies: set[_Compiled] = set()
        self.size, self.seconds = 0, 0.0

    def add(self, hold: Hold) -> None:
        self.holds.append(hold)
        self.size += 0 if hold.compiled in self.copies else hold.compiled.size
        self.copies.add(hold.compiled)
        self.seconds += hold.seconds

    def recount(self) -> None:
        holds = [each for each in self.holds if (own := each.request()) and not own.is_finished()]
        self.holds, self.copies = holds, {hold.compiled for hold in holds}
        self.size = sum(compiled.size for compiled in self.copies)
        self.seconds = sum(hold.seconds for hold in holds)


class GrammarShares:
    def __init__(self) -> None:
        self._lock, self._counted_at = threading.Lock(), 0.0
        self._shares: dict[str, _Share] = {}
        # What the backends' caches hold at least, and so would not compile a second time.
        self._cached: LRUCache[str, _Compiled] = LRUCache(GRAMMAR_BYTES, lambda each: each.size)

    def take(self, request: Any, cost: GrammarCost, *, is_cached: bool) -> Hold | None:
        """None while the tenant's other requests leave no room for it."""
        with self._lock:
            self._recount()
            share = self._shares.setdefault(cost.tenant, _Share())
            known = self._cached.get(cost.content) if is_cached else None
            compiled = known or _Compiled(cost.size)
            size = share.size + (0 if compiled in share.copies else cost.size)
            if share.holds and (
                size > GRAMMAR_BYTES or share.seconds + cost.seconds > MASK_SECONDS
            ):
                return None
            if is_cached:
                self._cached[cost.content] = compiled
            share.add(hold := Hold(weakref.ref(request), share, cost, compiled, cost.seconds))
            return hold

    def _recount(self) -> None:
        """The scheduler asks for each waiting request in each step, so not on every call."""
        if (now := time.monotonic()) - self._counted_at > _RECOUNT_SECONDS:
            for share in self._shares.values():
                share.recount()
            self._shares = {name: share for name, share in self._shares.items() if share.holds}
            self._counted_at = now
