"""`GET /v1/exports/{name}`."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse

from adapter_server.http.context import current_caller, current_context
from adapter_server.http.headers import VERSIONS_HEADER
from adapter_server.http.routers import own_router
from adapter_server.releases.archives import Archives
from adapter_server.replies import Part


def export_router(archives: Archives) -> APIRouter:
    router = own_router("Adapters")

    @router.get("/exports/{name:path}", response_class=FileResponse)
    async def export_adapter(
        name: str,
        request: Request,
        part: Annotated[Part | None, Query(description="Which half of a pair.")] = None,
    ) -> FileResponse:
        """Download a version as a zip of the folder that PEFT would have saved."""
        stack = current_context.get().stack
        version, archive = await archives.make(name, part, current_caller(), stack)
        filename = f"{version.name.replace('/', '_').replace(':', '_')}-{version.number}.zip"
        headers = {VERSIONS_HEADER: str(version), "Cache-Control": "no-store"}
        return FileResponse(archive, headers=headers, filename=filename)

    return router
