"""`GET /v1/exports/{name}`."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse

from adapter_commons.errors import writing_to_disk
from adapter_commons.sources.archives import write_zip
from adapter_server.http.context import current_caller, current_context
from adapter_server.http.headers import VERSIONS_HEADER
from adapter_server.http.routers import own_router
from adapter_server.lifecycle.export import export
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.replies import Part


def export_router(manager: AdapterManager) -> APIRouter:
    router = own_router("Adapters")
    # An export may hold whole embedding tables in memory.
    turn = asyncio.Lock()

    @router.get("/exports/{name:path}", response_class=FileResponse)
    async def export_adapter(
        name: str,
        request: Request,
        part: Annotated[Part | None, Query(description="Which half of a pair.")] = None,
    ) -> FileResponse:
        """Download a version as a zip of the folder that PEFT would have saved."""
        scratch = current_context.get().stack.enter_context(manager.store.scratch())
        files = scratch / "files"
        async with turn:
            with writing_to_disk():
                version = await export(manager, name, files, part, current_caller())
                archive = await asyncio.to_thread(write_zip, files, scratch / "files.zip")
        filename = f"{version.name.replace('/', '_').replace(':', '_')}-{version.number}.zip"
        headers = {VERSIONS_HEADER: str(version), "Cache-Control": "no-store"}
        return FileResponse(archive, headers=headers, filename=filename)

    return router
