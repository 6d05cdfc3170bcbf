"""The routes behind `apply`."""

import asyncio
from collections.abc import Callable

from fastapi import APIRouter, Request

from adapter_commons.catalog.requests import DeclaredState
from adapter_commons.errors import ForbiddenError, quote
from adapter_server.http.add_routes import UPLOAD_FORM, Uploads
from adapter_server.http.admin_bodies import DraftSource, MarksBody, Page
from adapter_server.http.body_limit import is_upload
from adapter_server.http.context import current_caller, current_context
from adapter_server.http.routers import author_of, documented, own_router, parsed
from adapter_server.http.sources import Sources, check_may_name_sources
from adapter_server.releases.applying import Applying
from adapter_server.releases.drafting import Drafting
from adapter_server.replies import Difference, DraftInfo
from adapter_server.tenants.semaphore import TenantSemaphore


def apply_router(
    applying: Applying,
    drafting: Drafting,
    uploads: Uploads,
    sources: Sources,
    check_name: Callable[[str], None],
) -> APIRouter:
    router, turns = own_router("Declared state"), TenantSemaphore(each=1)

    @router.post("/apply", openapi_extra=documented(DeclaredState))
    async def apply_state(request: Request) -> Difference:
        """Make the names match their declarations, or only say what would change."""
        caller = current_caller()
        with await turns.take(caller.prefix):
            return await applying.apply(await parsed(request, DeclaredState), caller)

    @router.put("/drafts/{name:path}", openapi_extra=documented(DraftSource, other=UPLOAD_FORM))
    async def make_draft(name: str, request: Request) -> DraftInfo:
        """Check and store an adapter for a later `apply`. No name changes."""
        caller = author_of(request, name).caller
        check_name(name)
        if is_upload(current_context.get().rule, request.headers):
            uploads.check_fits_alone(request, caller)
            async with uploads.received(name, request) as (folder, fields):
                return await drafting.make(name, folder, fields.options, caller, is_upload=True)
        check_may_name_sources(caller)
        body = await parsed(request, DraftSource)
        source = await sources.permitted(name, body)
        return await drafting.make(name, source, body.options, caller, is_upload=False)

    @router.post("/marks", openapi_extra=documented(MarksBody))
    async def find_marks(request: Request) -> Page[str]:
        """Give the present mark of each source, without downloading any."""

        async def mark(name: str, body: DraftSource) -> str:
            try:
                check_may_name_sources(caller)
                return await drafting.mark(name, await sources.permitted(name, body), body.options)
            except ForbiddenError as error:
                raise ForbiddenError(
                    f"{quote(name)} has {quote(body.source)}, but {error}"
                ) from error

        caller, given = current_caller(), (await parsed(request, MarksBody)).sources
        return Page(data=await asyncio.gather(*(mark(*each) for each in given)))

    return router
