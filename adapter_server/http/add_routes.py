"""`PUT /v1/adapters/{name}`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from adapter_commons.catalog.quota import check_fits_alone
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.requests import Arrival, Author
from adapter_commons.errors import RequestError, naming_adapter
from adapter_commons.identity.callers import Caller
from adapter_commons.sources.marks import folder_mark
from adapter_commons.store.files import Store
from adapter_server.catalog_copy.follower import Follower
from adapter_server.http.admin_bodies import ComposeBody, MergeBody, SourceBody, UploadFields
from adapter_server.http.body_limit import is_upload
from adapter_server.http.context import current_context
from adapter_server.http.routers import author_of, documented, inlined, own_router, parsed, tagged
from adapter_server.http.sources import Sources, check_may_name_sources
from adapter_server.http.uploads import receive_upload
from adapter_server.releases.changes import Adding, Changes
from adapter_server.releases.combine import Combiner
from adapter_server.releases.description import Descriptions
from adapter_server.replies import AdapterInfo
from adapter_server.tenants.quotas import Quotas

_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FIELDS = {"files": _FILES, **inlined(UploadFields.model_json_schema())["properties"]}
UPLOAD_FORM = {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS}}}
_Added = tuple[Entry, Arrival]


class _AnyAddBody(BaseModel):
    """Tells which of the three bodies was meant."""

    source: Any = None
    merge: Any = None
    compose: Any = None


@dataclass(frozen=True)
class Uploads:
    changes: Changes
    follower: Follower
    quotas: Quotas
    store: Store
    max_adapter_bytes: int

    async def add(self, name: str, request: Request, author: Author) -> _Added:
        """A client that leaves before the change is made has called it off."""

        def check_connected() -> None:
            if leaving.done():
                raise ClientDisconnect

        length = _length(request, author.caller)
        if author.caller.key:
            await self.follower.sync()
        with self.quotas.reserved(author.caller, name, length):
            async with self.received(name, request) as (folder, fields):
                options = fields.options
                leaving = asyncio.ensure_future(request.receive())
                try:
                    with naming_adapter(name):
                        mark = await asyncio.to_thread(folder_mark, folder, options)
                    adding = Adding(author, fields, "upload", mark)
                    entry = await self.changes.add(
                        name, folder, options=options, before_commit=check_connected, adding=adding
                    )
                finally:
                    leaving.cancel()
        return entry, fields

    @asynccontextmanager
    async def received(
        self, name: str, request: Request
    ) -> AsyncIterator[tuple[Path, UploadFields]]:
        with self.store.scratch() as folder:
            with naming_adapter(name):
                fields = await receive_upload(request, folder, self.max_adapter_bytes)
            yield folder, fields

    def check_fits_alone(self, request: Request, caller: Caller) -> None:
        """For a draft, since its `apply` may free the room that it needs."""
        check_fits_alone(caller, _length(request, caller))


def _length(request: Request, caller: Caller) -> int:
    if (length := request.headers.get("content-length")) is None and caller.max_bytes is not None:
        raise RequestError("this key has a quota, so an upload needs a Content-Length header")
    return int(length or 0)


def add_router(
    changes: Changes,
    combiner: Combiner,
    uploads: Uploads,
    descriptions: Descriptions,
    sources: Sources,
) -> APIRouter:
    router = own_router("Adapters")

    async def add_described(name: str, request: Request, author: Author) -> _Added:
        given = (await parsed(request, _AnyAddBody)).model_fields_set
        if "merge" in given:
            merge = await parsed(request, MergeBody)
            return await combiner.merge(name, merge.merge, Adding(author, merge)), merge
        if "compose" in given:
            pair = await parsed(request, ComposeBody)
            return await combiner.compose(name, pair.compose, Adding(author, pair)), pair
        check_may_name_sources(author.caller)
        body = await parsed(request, SourceBody)
        source = await sources.permitted(name, body)
        adding = Adding(author, body)
        return await changes.add(name, source, options=body.options, adding=adding), body

    add_bodies = documented(SourceBody, MergeBody, ComposeBody, other=UPLOAD_FORM)

    @router.put("/adapters/{name:path}", openapi_extra=add_bodies)
    async def add_adapter(name: str, request: Request, response: Response) -> AdapterInfo:
        """Add or stage a version: from a source, an upload, a merge of LoRAs, or a pair."""
        author = author_of(request, name)
        changes.check_name(name)
        changes.check_is_not_transient(name)
        if is_upload(current_context.get().rule, request.headers):
            added = await uploads.add(name, request, author)
        else:
            added = await add_described(name, request, author)
        return tagged(response, descriptions.added(*added, author.caller))

    return router
