"""Reads events, usage and hidden names. A long report holds up no change, load or other tenant."""

import asyncio
from dataclasses import replace
from functools import partial

from adapter_commons.admission.threads import FairThreads
from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.reports import Event, Subject, TenantUsage, UsageRow
from adapter_commons.catalog.totals import UsageQuery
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
        self,
        caller: Caller,
        name: str,
        after: int,
        limit: int,
        *,
        newest_first: bool,
        of: Subject | None = None,
    ) -> list[Event]:
        query = (name, caller.prefix, after, limit)
        read = partial(self._catalog.events.read, *query, newest_first=newest_first, of=of)
        return await self._threads.run(caller.prefix, read)

    async def usage(self, asked: UsageQuery, offset: int, limit: int) -> list[UsageRow]:
        read = partial(self._catalog.totals.read, await self._up_to_date(asked), offset, limit)
        return await self._threads.run(asked.caller.prefix, read)

    async def usage_by_tenant(self, asked: UsageQuery) -> list[TenantUsage]:
        read = partial(self._catalog.totals.by_tenant, await self._up_to_date(asked))
        return await self._threads.run(asked.caller.prefix, read)

    async def hidden(self, caller: Caller) -> dict[str, Entry]:
        return await self._threads.run(caller.prefix, partial(self._catalog.hidden, caller.prefix))

    async def _up_to_date(self, asked: UsageQuery) -> UsageQuery:
        """It includes what this replica has counted so far, even if that cannot be written."""
        try:
            await asyncio.wait_for(self._ledger.write(), _WRITE_SECONDS)
        except (StorageError, TimeoutError):
            return replace(asked, unwritten=self._ledger.unwritten())
        return asked
