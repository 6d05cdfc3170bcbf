"""Counts requests and tokens for billing, and writes the counts to the catalog."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime

from adapter_commons.catalog.totals import COUNTS, GROUPS, OTHER_MODELS, Totals
from adapter_commons.errors import StorageError
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.mixes import without_weights
from adapter_server.log import Incidents

logger = logging.getLogger(__name__)

WRITE_SECONDS = 2
_CLOSING_SECONDS = 10
_ROWS_IN_MEMORY = 10_000
# A tenant can make up any number of names and aliases. On one day and replica it gets this many
# rows, and two for each name that it has. Its other models share a row.
TENANT_ROWS = 1000
_COLUMNS = (*GROUPS, "writer", *COUNTS)
_Group = tuple[date, str, str, str, str]


@dataclass
class _Sheet:
    """One tenant's counts on one day."""

    day: date
    writer: str = field(default_factory=lambda: uuid.uuid4().hex)
    # By key and model.
    counts: dict[tuple[str, str], tuple[int, int, int]] = field(default_factory=dict)


class Ledger:
    """Whole counts go into rows of this ledger's own, so a repeated write adds nothing."""

    def __init__(self, totals: Totals, names_under: Callable[[str], int] = lambda _: 0) -> None:
        self._totals, self._names_under = totals, names_under
        self._sheets: dict[str, _Sheet] = {}
        self._unwritten: dict[_Group, tuple[int, int, int]] = {}
        # Those whose counts are not all written.
        self.callers: set[Caller] = set()
        self._thread = ThreadPoolExecutor(1, "adapter-usage")
        self._incidents = Incidents(logger)

    def add(self, caller: Caller, model: str, requests: int, prompt: int, completion: int) -> None:
        tenant, today = caller.prefix, datetime.now(UTC).date()
        sheet, model = self._sheets.get(tenant), without_weights(model)
        if not sheet or sheet.day != today or (not tenant and len(sheet.counts) > _ROWS_IN_MEMORY):
            sheet = self._sheets[tenant] = _Sheet(today)
        is_new = tenant and (caller.name, model) not in sheet.counts
        if is_new and len(sheet.counts) >= TENANT_ROWS + 2 * self._names_under(tenant):
            model = OTHER_MODELS
        old = sheet.counts.get((caller.name, model), (0, 0, 0))
        new = (old[0] + requests, old[1] + prompt, old[2] + completion)
        sheet.counts[caller.name, model] = new
        self._unwritten[today, caller.name, tenant, model, sheet.writer] = new
        self.callers.add(caller)

    def start_afresh(self) -> None:
        """After a purge, or a tenant that came back on the same day would get its old counts."""
        self._sheets.clear()

    def unwritten(self) -> list[dict[str, object]]:
        """As `Totals.write` takes them."""
        rows = ((*group, *counts) for group, counts in self._unwritten.items())
        return [dict(zip(_COLUMNS, row, strict=True)) for row in rows]

    async def write(self) -> None:
        if not (due := self._unwritten.copy()):
            return
        rows = self.unwritten()
        await asyncio.get_running_loop().run_in_executor(self._thread, self._totals.write, rows)
        for group, counts in due.items():
            if self._unwritten.get(group) == counts:
                del self._unwritten[group]
        names = {key for _, key, *_ in self._unwritten}
        self.callers = {caller for caller in self.callers if caller.name in names}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            try:
                await self.write()
            except Exception as error:
                self._incidents.report(f"Usage stays in memory until it can be written: {error}")

    async def close(self) -> None:
        with suppress(StorageError, TimeoutError):
            await asyncio.wait_for(self.write(), _CLOSING_SECONDS)
        for group, counts in self._unwritten.items():
            row = dict(zip(_COLUMNS, (*map(str, group), *counts), strict=True))
            logger.error("This usage could not be written: %s", row)
        self._thread.shutdown(wait=False, cancel_futures=True)
