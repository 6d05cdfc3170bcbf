"""The routes that list, show, release and remove adapters."""

from bisect import bisect
from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.requests import Update
from adapter_commons.errors import ForbiddenError, RequestError
from adapter_server.http.admin_bodies import MAX_PAGE, AdapterPage, RollbackBody
from adapter_server.http.context import current_caller
from adapter_server.http.routers import author_of, documented, own_router, parsed, tagged
from adapter_server.manager import AdapterManager
from adapter_server.releases.description import (
    describe,
    describe_hidden,
    describe_removal,
    describe_rolled_back,
    listed_names,
)
from adapter_server.replies import AdapterInfo, Removal, SlotList
from adapter_server.serving.slot_listing import describe_slots
from adapter_server.serving.visibility import Sight


def admin_router(manager: AdapterManager) -> APIRouter:
    router = own_router("Adapters")

    @router.get("/adapters")
    async def list_adapters(
        request: Request,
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
            entries: Mapping[str, Entry] = await manager.reports.hidden(caller)
            names = sorted(n for n in entries if search.lower() in n.lower())
        else:
            names = await listed_names(manager, search, loaded, caller)
            entries = manager.registry.entries
        first, sight = bisect(names, after), Sight(manager, caller)
        page = [
            describe_hidden(manager, entries[name], caller, sight)
            if hidden
            else describe(manager, name, entries.get(name), caller, sight)
            for name in names[first : first + limit]
        ]
        has_more = first + limit < len(names)
        return AdapterPage(data=page, total=len(names), offset=first, has_more=has_more)

    @router.get("/slots")
    async def list_slots(request: Request) -> SlotList:
        """Say which adapters hold the device slots of each kind."""
        await manager.residency.refresh_slots()
        kinds = describe_slots(manager, current_caller())
        return SlotList(base_model=manager.base.served_names[0], data=kinds)

    @router.get("/adapters/{name:path}")
    async def show_adapter(name: str, request: Request, response: Response) -> AdapterInfo:
        """Describe an adapter and its kept versions."""
        (caller := current_caller()).check_sees(name)
        if "@" in name and name not in manager.source_errors:
            raise RequestError("this route describes all versions of a name; leave out the @ part")
        await manager.follower.try_sync()
        await manager.residency.refresh_slots()
        if not (entry := manager.registry.entries.get(name)):
            manager.follower.check_in_touch()
        if name not in manager.source_errors:
            entry = manager.registry.entry(name, caller)
        return tagged(response, describe(manager, name, entry, caller))

    @router.patch("/adapters/{name:path}", openapi_extra=documented(Update))
    async def update_adapter(name: str, request: Request, response: Response) -> AdapterInfo:
        """Promote a version, and set aliases, a split, labels or `keep_loaded`, all at once."""
        author, update = author_of(request, name), await parsed(request, Update)
        if author.caller.key and update.keep_loaded is not None:
            raise ForbiddenError("keep_loaded affects other tenants; ask the admin to change it")
        entry = await manager.changes.update(name, update, author)
        return tagged(response, describe(manager, entry.name, entry, author.caller))

    @router.post("/adapters/{name:path}/rollback", openapi_extra=documented(RollbackBody))
    async def roll_back_adapter(name: str, request: Request, response: Response) -> AdapterInfo:
        """Undo the last release, unless a rollback has done so, or make a given version current."""
        author, body = author_of(request, name), await parsed(request, RollbackBody)
        entry, was_repeated = await manager.changes.rollback(name, body.version, author)
        return tagged(response, describe_rolled_back(manager, entry, was_repeated, author.caller))

    @router.delete("/adapters/{name:path}")
    async def remove_adapter(name: str, request: Request) -> Removal:
        """Remove an adapter with all its versions, or retire `name@N`. Running requests go on."""
        author = author_of(request, name)
        if name in manager.transients:
            author.check_match(name, None)
            manager.transients.unload(name)
            return Removal(name=name)
        return describe_removal(name, await manager.changes.remove(name, author=author))

    return router
