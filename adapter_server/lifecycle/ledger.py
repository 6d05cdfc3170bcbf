"""Counts requests and tokens for billing, and writes the counts to the catalog."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime

from adapter_commons.catalog.totals import COUNTS, GROUPS, Totals
from adapter_commons.errors import StorageError
from adapter_commons.identity.callers import Caller
from adapter_server.log import Incidents

logger = logging.getLogger(__name__)

WRITE_SECONDS = 2
_CLOSING_SECONDS = 10
_ROWS_IN_MEMORY = 10_000
_COLUMNS = (*GROUPS, "writer", *COUNTS)
_Group = tuple[date, str, str, str, str]


class Ledger:
    """It writes whole counts into rows of its own, so a write that is repeated adds nothing."""

    def __init__(self, totals: Totals) -> None:
        self._totals, self._writer = totals, uuid.uuid4().hex
        self._counts: dict[_Group, tuple[int, int, int]] = {}
        self._unwritten: dict[_Group, tuple[int, int, int]] = {}
        self._thread = ThreadPoolExecutor(1, "adapter-usage")
        self._unsettled: set[Callable[[], None]] = set()
        self._incidents = Incidents(logger)

    @property
    def is_billing(self) -> bool:
        """Whether the engine is at work for some request."""
        return bool(self._unsettled)

    def add(self, caller: Caller, model: str, requests: int, prompt: int, completion: int) -> None:
        if len(self._counts) > _ROWS_IN_MEMORY:
            self._counts, self._writer = {}, uuid.uuid4().hex
        group = (datetime.now(UTC).date(), caller.name, caller.prefix, model, self._writer)
        old = self._counts.get(group, (0, 0, 0))
        new = (old[0] + requests, old[1] + prompt, old[2] + completion)
        self._counts[group] = self._unwritten[group] = new

    async def write(self) -> None:
        if not (due := self._unwritten.copy()):
            return
        rows = [dict(zip(_COLUMNS, (*group, *due[group]), strict=True)) for group in due]
        await asyncio.get_running_loop().run_in_executor(self._thread, self._totals.write, rows)
        for group, counts in due.items():
            if self._unwritten.get(group) == counts:
                del self._unwritten[group]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            try:
                await self.write()
            except Exception as error:
                self._incidents.report(f"Usage stays in memory until it can be written: {error}")

    @contextmanager
    def settling(self, settle: Callable[[], None]) -> Iterator[None]:
        """Calls `settle` once: when the block is left, or when the server stops."""
        self._unsettled.add(settle)
        try:
            yield
        finally:
            if settle in self._unsettled:
                self._unsettled.remove(settle)
                settle()

    async def close(self) -> None:
        while self._unsettled:
            self._unsettled.pop()()
        with suppress(StorageError, TimeoutError):
            await asyncio.wait_for(self.write(), _CLOSING_SECONDS)
        for group, counts in self._unwritten.items():
            row = dict(zip(_COLUMNS, (*map(str, group), *counts), strict=True))
            logger.error("This usage could not be written: %s", row)
        self._thread.shutdown(wait=False, cancel_futures=True)


@dataclass
class Bill:
    """Of one HTTP request, which counts once however often it runs the engine."""

    ledger: Ledger
    caller: Caller
    model: str
    _is_counted: bool = False

    def add(self, prompt_tokens: int, completion_tokens: int) -> None:
        requests, self._is_counted = not self._is_counted, True
        self.ledger.add(self.caller, self.model, requests, prompt_tokens, completion_tokens)
