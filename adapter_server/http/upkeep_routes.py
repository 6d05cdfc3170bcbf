"""The routes that back the store up, check it, and purge a tenant from it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from adapter_commons.catalog.reports import Belongings
from adapter_commons.errors import StorageError
from adapter_commons.store.folder import StoreFolder
from adapter_commons.upkeep.backing_up import backup_chunks
from adapter_commons.upkeep.checking import check_store
from adapter_commons.upkeep.reports import StoreCheck
from adapter_server.http.admin_bodies import PurgeBody
from adapter_server.http.context import current_context
from adapter_server.http.routers import documented, own_router, parsed
from adapter_server.releases.purging import Purging
from adapter_server.replies import Purge
from adapter_server.tenants.ledger import Ledger

logger = logging.getLogger(__name__)
# A page of the check ends before a load balancer's usual minute is over.
_CHECK_SECONDS = 20


def store_router(folder: StoreFolder, ledger: Ledger, note_backup: Callable[[], None]) -> APIRouter:
    router = own_router("The store")

    @router.get("/backup", response_class=StreamingResponse)
    async def download_backup() -> StreamingResponse:
        """Download one moment of the catalog, with the files of all its versions."""
        # If the catalog is down, the backup says so.
        with suppress(StorageError):
            await ledger.write()
        chunks, thread = backup_chunks(folder, note_backup), ThreadPoolExecutor(1, "adapter-backup")
        # If the client leaves, the thread first ends its chunk, and then lets go of the files.
        stack = current_context.get().stack
        stack.callback(thread.shutdown, wait=False)
        stack.callback(thread.submit, chunks.close)

        async def stream() -> AsyncIterator[bytes]:
            loop = asyncio.get_running_loop()
            while (chunk := await loop.run_in_executor(thread, next, chunks, None)) is not None:
                yield chunk

        logger.info("A backup is being downloaded")
        headers = {"Cache-Control": "no-store"}
        return StreamingResponse(stream(), headers=headers, media_type="application/zip")

    @router.get("/store-check")
    async def check_files(
        after: Annotated[str, Query(description="The `next` of the previous page.")] = "",
    ) -> StoreCheck:
        """Hash the stored files, and list those that are missing, damaged or orphaned."""
        return await asyncio.to_thread(check_store, folder, after, _CHECK_SECONDS)

    return router


def purge_router(purging: Purging) -> APIRouter:
    router = own_router("The store")

    @router.get("/purge")
    async def survey_tenant(prefix: str) -> Belongings:
        """Say what a purge would delete."""
        return await purging.survey(prefix)

    @router.post("/purge", openapi_extra=documented(PurgeBody))
    async def close_tenant(request: Request) -> Belongings:
        """Revoke the tenant's keys, and wait until its usage is final."""
        return await purging.close((await parsed(request, PurgeBody)).prefix)

    @router.delete("/purge")
    async def erase_tenant(prefix: str) -> Purge:
        """Delete all that the store has of the tenant, its usage too."""
        return await purging.erase(prefix)

    return router
