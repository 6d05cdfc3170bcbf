"""Reads events, usage and hidden names. A long report holds up no change, load or other tenant."""

import asyncio
from datetime import date
from functools import partial

from adapter_commons.admission.threads import FairThreads
from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.reports import Event, UsageRow
from adapter_commons.errors import StorageError
from adapter_commons.identity.callers import Caller
from adapter_server.tenants.ledger import Ledger

_PARALLEL_READS = 4
# Counts that are written first make a cheaper query, but a reader does not wait long for that.
_WRITE_SECONDS = 0.2


class Reports:
    def __init__(self, catalog: Catalog, ledger: Ledger) -> None:
        self._catalog, self._ledger = catalog, ledger
        self._threads = FairThreads(_PARALLEL_READS, "adapter-report")

    def close(self) -> None:
        self._threads.close()

    async def events(
        self, caller: Caller, name: str, after: int, limit: int, *, newest_first: bool
    ) -> list[Event]:
        query = (name, caller.prefix, after, limit)
        read = partial(self._catalog.events.read, *query, newest_first=newest_first)
        return await self._threads.run(caller.prefix, read)

    async def usage(
        self, caller: Caller, since: date, until: date, offset: int, limit: int
    ) -> list[UsageRow]:
        """It includes what this replica has counted so far, even if that cannot be written."""
        read = partial(self._catalog.totals.read, caller, since, until, offset, limit)
        try:
            await asyncio.wait_for(self._ledger.write(), _WRITE_SECONDS)
        except (StorageError, TimeoutError):
            read = partial(read, unwritten=self._ledger.unwritten())
        return await self._threads.run(caller.prefix, read)

    async def hidden(self, caller: Caller) -> dict[str, Entry]:
        return await self._threads.run(caller.prefix, partial(self._catalog.hidden, caller.prefix))
