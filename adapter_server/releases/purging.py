"""Offboards a tenant in two steps, so that its usage can be read in between."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from adapter_commons.catalog.reports import Belongings
from adapter_commons.errors import ConflictError, quote_some
from adapter_commons.identity.callers import ADMIN
from adapter_commons.identity.names import check_prefix
from adapter_commons.store.folder import StoreFolder
from adapter_server.releases.changes import Changes
from adapter_server.releases.collector import COLLECTED_SECONDS, Collector
from adapter_server.releases.replicas import Replicas
from adapter_server.replies import Purge
from adapter_server.tenants.ledger import Ledger

logger = logging.getLogger(__name__)
# Each step ends before a load balancer's usual minute is over.
WAIT_SECONDS = 20
_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Purging:
    folder: StoreFolder
    changes: Changes
    replicas: Replicas
    collector: Collector
    ledger: Ledger

    async def survey(self, prefix: str) -> Belongings:
        check_prefix(prefix)
        await self.ledger.write()
        return await asyncio.to_thread(self.folder.catalog.erasure.survey, prefix)

    async def close(self, prefix: str) -> Belongings:
        """Revokes the keys. On return, the usage of all live replicas is final."""
        check_prefix(prefix)
        await self.changes.in_catalog(self.folder.catalog.erasure.revoke_keys, prefix, ADMIN.name)
        if busy := await _until_none(lambda: self.replicas.not_done_with(prefix)):
            raise ConflictError(
                f"the tenant's keys are revoked, but it still has requests on the replicas "
                f"{quote_some(busy)}, and nothing was deleted; purge it again when they have ended"
            )
        return await self.survey(prefix)

    async def erase(self, prefix: str) -> Purge:
        """A repeat is harmless, and finishes what an earlier one had to leave."""
        check_prefix(prefix)
        catalog, unfinished = self.folder.catalog, []
        gone, digests = await self.changes.in_catalog(catalog.erasure.erase, prefix, ADMIN.name)
        logger.info("A tenant with %d adapters was purged", len(gone.adapters))
        for digest in digests:
            self.collector.note(digest)
        if behind := await _until_none(lambda: self.replicas.not_done_with(prefix)):
            unfinished.append(f"the replicas {quote_some(behind)} have not followed yet")
        await asyncio.sleep(COLLECTED_SECONDS if digests else 0)
        if held := await _until_none(lambda: asyncio.to_thread(self.folder.delete, digests)):
            unfinished.append(f"requests still use {len(held)} of its adapters' files")
        else:
            await self.changes.in_catalog(catalog.erasure.finish, prefix)
        silent = await asyncio.to_thread(catalog.roster.forget_the_silent)
        if not await asyncio.to_thread(catalog.database.scrub):
            unfinished.append("the database was too busy or too full to rewrite its files")
        return Purge(**gone.model_dump(), unfinished=unfinished, silent_hosts=silent)


async def _until_none(find: Callable[[], Awaitable[list[str]]]) -> list[str]:
    """What is still found when the time is up."""
    deadline = time.monotonic() + WAIT_SECONDS
    while (found := await find()) and time.monotonic() < deadline:
        await asyncio.sleep(_TICK_SECONDS)
    return found
