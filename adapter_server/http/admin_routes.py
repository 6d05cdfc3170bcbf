"""The routes that list, add, replace, roll back and remove adapters."""

import asyncio
from bisect import bisect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from adapter_commons.catalog.records import Entry
from adapter_commons.errors import ForbiddenError, naming_adapter, quote, reading_source
from adapter_commons.identity.options import Options
from adapter_commons.sources.source import BucketSource, HubSource, Source, confine, parse_source
from adapter_server.http.admin_access import AdminAccess
from adapter_server.http.admin_bodies import (
    AdapterPage,
    ComposeBody,
    LoadLoraBody,
    MergeBody,
    Removal,
    RollbackBody,
    SlotList,
    SourceBody,
    UnloadLoraBody,
)
from adapter_server.http.body_limit import is_upload
from adapter_server.http.guarded import documented, guarded_router, parsed
from adapter_server.http.uploads import MAX_PARTS, receive_upload
from adapter_server.lifecycle.combine import add_merge, add_pair
from adapter_server.lifecycle.description import (
    AdapterInfo,
    describe,
    describe_hidden,
    listed_names,
)
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.lifecycle.slots import describe_slots

MAX_PAGE = 1000
_WHERE_OPTIONS_GO = f"the options are {', '.join(Options.model_fields)}, and go into the body"

_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FIELDS = {"files": _FILES, **Options.model_json_schema()["properties"]}
_UPLOAD = {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS}}}


class _AnyAddBody(BaseModel):
    """Tells which of the three bodies was meant."""

    source: Any = None
    merge: Any = None
    compose: Any = None


def admin_router(
    manager: AdapterManager,
    access: AdminAccess,
    roots: Sequence[Path | BucketSource],
    hub_sources: bool = True,
) -> APIRouter:
    router = guarded_router(access, "Adapters")

    def permitted_source(name: str, body: SourceBody) -> Source:
        with naming_adapter(name), reading_source():
            source = parse_source(body.source, body.subfolder, body.revision)
            if isinstance(source, HubSource) and not hub_sources:
                raise ForbiddenError(
                    "the server was started with --no-hub-sources; download the adapter and "
                    "upload it"
                )
            confine(source, roots)
            return source

    async def add_upload(name: str, request: Request, ignored: list[str]) -> Entry:
        with manager.store.scratch() as folder:
            with naming_adapter(name):
                limit = manager.limits.max_adapter_bytes
                options, unknown = await receive_upload(request, folder, limit)
            ignored += [f"the form field {quote(field)}" for field in unknown]
            return await manager.changes.add(name, folder, options=options)

    async def add_described(name: str, request: Request) -> Entry:
        given = (await parsed(request, _AnyAddBody)).model_fields_set
        if "merge" in given:
            return await add_merge(manager, name, (await parsed(request, MergeBody)).merge)
        if "compose" in given:
            return await add_pair(manager, name, (await parsed(request, ComposeBody)).compose)
        body = await parsed(request, SourceBody)
        source = await asyncio.to_thread(permitted_source, name, body)
        options = Options.model_validate(body.model_dump())
        return await manager.changes.add(name, source, options=options)

    @router.get("/adapters")
    async def list_adapters(
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
        after: Annotated[str, Query(description="The last name of the previous page.")] = "",
        search: Annotated[str, Query(description="A part of the name, in any case.")] = "",
        loaded: Annotated[bool, Query(description="Only those in host or device memory.")] = False,
        hidden: Annotated[bool, Query(description="Instead, those whose source is gone.")] = False,
    ) -> AdapterPage:
        """List adapters in the order of their names."""
        if hidden:
            entries: Mapping[str, Entry] = await manager.changes.hidden()
            names = sorted(name for name in entries if search.lower() in name.lower())
        else:
            names, entries = await listed_names(manager, search, loaded), manager.registry.entries
        first = bisect(names, after)
        page = [
            describe_hidden(manager, entries[name])
            if hidden
            else describe(manager, name, entries.get(name))
            for name in names[first : first + limit]
        ]
        return AdapterPage(data=page, total=len(names), has_more=first + limit < len(names))

    @router.get("/slots")
    async def list_slots() -> SlotList:
        """Say which adapters hold the device slots of each kind."""
        await manager.residency.refresh_slots()
        return SlotList(base_model=manager.base.served_names[0], data=describe_slots(manager))

    @router.get("/adapters/{name:path}")
    async def show_adapter(name: str) -> AdapterInfo:
        """Describe an adapter and its kept versions."""
        await manager.follower.try_sync()
        await manager.residency.refresh_slots()
        if name not in manager.registry.entries:
            manager.follower.check_in_touch()
        if name in manager.source_errors:
            return describe(manager, name, manager.registry.entries.get(name))
        return describe(manager, name, manager.registry.entry(name))

    add_bodies = documented(SourceBody, MergeBody, ComposeBody, other=_UPLOAD)

    @router.put("/adapters/{name:path}", openapi_extra=add_bodies)
    async def add_adapter(name: str, request: Request) -> AdapterInfo:
        """Add or replace an adapter: from a source, an upload, a merge of LoRAs, or a pair."""
        manager.changes.check_name(name)
        ignored = [
            f"the query option {quote(key)}" for key in list(request.query_params)[:MAX_PARTS]
        ]
        if is_upload(request.headers):
            entry = await add_upload(name, request, ignored)
        else:
            entry = await add_described(name, request)
        info = describe(manager, name, entry)
        info.warnings += [f"{what} was ignored; {_WHERE_OPTIONS_GO}" for what in ignored]
        return info

    @router.post("/adapters/{name:path}/rollback", openapi_extra=documented(RollbackBody))
    async def roll_back_adapter(name: str, request: Request) -> AdapterInfo:
        """Make the previous version current, or the given one."""
        body = await parsed(request, RollbackBody)
        return describe(manager, name, await manager.changes.rollback(name, body.version))

    @router.delete("/adapters/{name:path}")
    async def remove_adapter(name: str) -> Removal:
        """Remove an adapter with all its versions. Running requests end normally."""
        await manager.changes.remove(name)
        return Removal(name=name)

    as_text: dict[str, Any] = {"response_class": PlainTextResponse}

    @router.post("/load_lora_adapter", openapi_extra=documented(LoadLoraBody), **as_text)
    async def load_lora_adapter(request: Request) -> str:
        """vLLM's route. With `load_inplace` it adds a version to a name that exists."""
        body = await parsed(request, LoadLoraBody)
        name = body.lora_name
        source = await asyncio.to_thread(permitted_source, name, SourceBody(source=body.lora_path))
        await manager.changes.add(name, source, replace=body.load_inplace)
        return f"Success: LoRA adapter '{name}' added successfully."

    @router.post("/unload_lora_adapter", openapi_extra=documented(UnloadLoraBody), **as_text)
    async def unload_lora_adapter(request: Request) -> str:
        """vLLM's route. It removes the adapter."""
        name = (await parsed(request, UnloadLoraBody)).lora_name
        await manager.changes.remove(name)
        return f"Success: LoRA adapter '{name}' removed successfully."

    return router
