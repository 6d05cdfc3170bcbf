"""The routes that list, show, release, remove and export adapters."""

from bisect import bisect
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse

from adapter_commons.catalog.requests import Update
from adapter_commons.errors import RequestError
from adapter_server.http.admin_bodies import MAX_PAGE, AdapterPage, RollbackBody
from adapter_server.http.context import current_caller, current_context
from adapter_server.http.headers import VERSIONS_HEADER
from adapter_server.http.routers import author_of, documented, own_router, parsed, tagged
from adapter_server.releases.archives import Archives
from adapter_server.releases.changes import Changes
from adapter_server.releases.description import Descriptions, describe_removal
from adapter_server.releases.transients import Transients
from adapter_server.replies import AdapterInfo, Part, Removal, SlotList
from adapter_server.tenants.reports import Reports


def admin_router(
    changes: Changes, transients: Transients, descriptions: Descriptions, reports: Reports
) -> APIRouter:
    router = own_router("Adapters")

    @router.get("/adapters")
    async def list_adapters(
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
        after: Annotated[str, Query(description="The last name of the previous page.")] = "",
        search: Annotated[str, Query(description="A part of the name, in any case.")] = "",
        loaded: Annotated[bool, Query(description="Only those in host or device memory.")] = False,
        hidden: Annotated[bool, Query(description="Instead, those that are hidden.")] = False,
    ) -> AdapterPage:
        """List adapters in the order of their names."""
        caller = current_caller()
        if hidden and loaded:
            raise RequestError("a hidden name is never loaded; give only one of the two options")
        if hidden:
            entries = await reports.hidden(caller)
            names = sorted(n for n in entries if search.lower() in n.lower())
        else:
            names = await descriptions.names(search, loaded, caller)
        first = bisect(names, after)
        shown, has_more = names[first : first + limit], first + limit < len(names)
        if hidden:
            page = descriptions.hidden((entries[name] for name in shown), caller)
        else:
            page = descriptions.listed(shown, caller)
        return AdapterPage(data=page, total=len(names), offset=first, has_more=has_more)

    @router.get("/slots")
    async def list_slots() -> SlotList:
        """Say which adapters hold the device slots of each kind."""
        return await descriptions.slots(current_caller())

    @router.get("/adapters/{name:path}")
    async def show_adapter(name: str, response: Response) -> AdapterInfo:
        """Describe an adapter and its kept versions."""
        caller = current_context.get().caller_who_reads(name)
        if "@" in name and name not in descriptions.source_errors:
            raise RequestError("this route describes all versions of a name; leave out the @ part")
        return tagged(response, await descriptions.named(name, caller))

    @router.patch("/adapters/{name:path}", openapi_extra=documented(Update))
    async def update_adapter(name: str, request: Request, response: Response) -> AdapterInfo:
        """Promote a version, and set aliases, a split, labels, `keep_loaded` or `shared`."""
        author, update = author_of(request, name), await parsed(request, Update)
        for switch in update.switches:
            author.caller.check_may_set(switch)
        entry = await changes.update(name, update, author)
        return tagged(response, descriptions.of(entry, author.caller))

    @router.post("/adapters/{name:path}/rollback", openapi_extra=documented(RollbackBody))
    async def roll_back_adapter(name: str, request: Request, response: Response) -> AdapterInfo:
        """Undo the last release, unless a rollback has done so, or make a given version current."""
        author, body = author_of(request, name), await parsed(request, RollbackBody)
        entry, was_repeated = await changes.rollback(name, body.version, author)
        return tagged(response, descriptions.rolled_back(entry, was_repeated, author.caller))

    @router.delete("/adapters/{name:path}")
    async def remove_adapter(name: str, request: Request) -> Removal:
        """Remove an adapter with all its versions, or retire `name@N`. Running requests go on."""
        author = author_of(request, name)
        if name in transients:
            author.check_match(name, None)
            transients.unload(name)
            return Removal(name=name)
        return describe_removal(name, await changes.remove(name, author=author))

    return router


def export_router(archives: Archives) -> APIRouter:
    router = own_router("Adapters")

    @router.get("/exports/{name:path}", response_class=FileResponse)
    async def export_adapter(
        name: str, part: Annotated[Part | None, Query(description="Which half of a pair.")] = None
    ) -> FileResponse:
        """Download a version as a zip of the folder that PEFT would have saved."""
        stack = current_context.get().stack
        version, archive = await archives.make(name, part, current_caller(), stack)
        filename = f"{version.name.replace('/', '_').replace(':', '_')}-{version.number}.zip"
        headers = {VERSIONS_HEADER: str(version), "Cache-Control": "no-store"}
        return FileResponse(archive, headers=headers, filename=filename)

    return router
