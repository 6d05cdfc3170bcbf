"""`PUT /v1/adapters/{name}`."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.requests import Arrival, Author
from adapter_commons.errors import (
    ForbiddenError,
    RequestError,
    naming_adapter,
)
from adapter_commons.identity.options import Options
from adapter_server.http.admin_bodies import (
    ComposeBody,
    MergeBody,
    SourceBody,
    UploadFields,
)
from adapter_server.http.body_limit import is_upload
from adapter_server.http.context import current_context
from adapter_server.http.routers import (
    author_of,
    documented,
    inlined,
    own_router,
    parsed,
    tagged,
)
from adapter_server.http.sources import Sources
from adapter_server.http.uploads import receive_upload
from adapter_server.manager import AdapterManager
from adapter_server.releases.changes import Adding
from adapter_server.releases.combine import add_merge, add_pair
from adapter_server.releases.description import describe_added
from adapter_server.replies import AdapterInfo

_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FIELDS = {"files": _FILES, **inlined(UploadFields.model_json_schema())["properties"]}
_UPLOAD = {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS}}}
_Added = tuple[Entry, Arrival]


class _AnyAddBody(BaseModel):
    """Tells which of the three bodies was meant."""

    source: Any = None
    merge: Any = None
    compose: Any = None


def add_router(manager: AdapterManager, sources: Sources) -> APIRouter:
    router = own_router("Adapters")

    async def add_described(name: str, request: Request, author: Author) -> _Added:
        given = (await parsed(request, _AnyAddBody)).model_fields_set
        if "merge" in given:
            merge = await parsed(request, MergeBody)
            return await add_merge(manager, name, merge.merge, Adding(author, merge)), merge
        if "compose" in given:
            pair = await parsed(request, ComposeBody)
            return await add_pair(manager, name, pair.compose, Adding(author, pair)), pair
        if author.caller.key:
            raise ForbiddenError("only the admin key may name a source; upload the adapter's files")
        body = await parsed(request, SourceBody)
        source = await sources.permitted(name, body)
        options, adding = Options.model_validate(body.model_dump()), Adding(author, body)
        return await manager.changes.add(name, source, options=options, adding=adding), body

    add_bodies = documented(SourceBody, MergeBody, ComposeBody, other=_UPLOAD)

    @router.put("/adapters/{name:path}", openapi_extra=add_bodies)
    async def add_adapter(name: str, request: Request, response: Response) -> AdapterInfo:
        """Add or stage a version: from a source, an upload, a merge of LoRAs, or a pair."""
        author = author_of(request, name)
        manager.changes.check_name(name)
        if present := manager.registry.entries.get(name):
            present.check_is_stored()
        if is_upload(current_context.get().rule, request.headers):
            added = await _add_upload(manager, name, request, author)
        else:
            added = await add_described(name, request, author)
        return tagged(response, describe_added(manager, *added, author.caller))

    return router


async def _add_upload(
    manager: AdapterManager, name: str, request: Request, author: Author
) -> _Added:
    """A client that leaves before the change is made has called it off."""

    def check_connected() -> None:
        if leaving.done():
            raise ClientDisconnect

    caller, length = author.caller, request.headers.get("content-length")
    if caller.key:
        if length is None and caller.key.max_bytes is not None:
            raise RequestError("this key has a quota, so an upload needs a Content-Length header")
        await manager.follower.sync()
    with manager.quotas.reserved(caller, name, int(length or 0)), manager.store.scratch() as folder:
        with naming_adapter(name):
            limit = manager.limits.max_adapter_bytes
            fields = await receive_upload(request, folder, limit)
        options, adding = (
            Options.model_validate(fields.model_dump()),
            Adding(author, fields, "upload"),
        )
        leaving = asyncio.ensure_future(request.receive())
        try:
            entry = await manager.changes.add(
                name, folder, options=options, before_commit=check_connected, adding=adding
            )
        finally:
            leaving.cancel()
    return entry, fields
