"""The routes that add adapters: ours, and vLLM's."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.requests import Arrival, Author
from adapter_commons.errors import (
    ForbiddenError,
    RequestError,
    naming_adapter,
    quote,
    reading_source,
)
from adapter_commons.identity.options import Options
from adapter_commons.sources.source import BucketSource, HubSource, Source, confine, parse_source
from adapter_server.http.admin_access import AdminAccess
from adapter_server.http.admin_bodies import (
    ComposeBody,
    LoadLoraBody,
    MergeBody,
    SourceBody,
    UnloadLoraBody,
    UploadFields,
)
from adapter_server.http.body_limit import is_upload
from adapter_server.http.guarded import (
    author_of,
    documented,
    guarded_router,
    inlined,
    parsed,
    tagged,
)
from adapter_server.http.uploads import MAX_PARTS, check_staging_is_clear, receive_upload
from adapter_server.lifecycle.changes import Adding
from adapter_server.lifecycle.combine import add_merge, add_pair
from adapter_server.lifecycle.description import describe_added
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.replies import AdapterInfo

_WHERE_OPTIONS_GO = f"the options are {', '.join(UploadFields.model_fields)}, and go into the body"
_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FIELDS = {"files": _FILES, **inlined(UploadFields.model_json_schema())["properties"]}
_UPLOAD = {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS}}}
_Added = tuple[Entry, Arrival]


class _AnyAddBody(BaseModel):
    """Tells which of the three bodies was meant."""

    source: Any = None
    merge: Any = None
    compose: Any = None


def add_router(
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
        source = await asyncio.to_thread(permitted_source, name, body)
        options, adding = Options.model_validate(body.model_dump()), Adding(author, body)
        return await manager.changes.add(name, source, options=options, adding=adding), body

    add_bodies = documented(SourceBody, MergeBody, ComposeBody, other=_UPLOAD)

    @router.put("/adapters/{name:path}", openapi_extra=add_bodies)
    async def add_adapter(name: str, request: Request, response: Response) -> AdapterInfo:
        """Add or stage a version: from a source, an upload, a merge of LoRAs, or a pair."""
        author = author_of(request, name)
        manager.changes.check_name(name)
        check_staging_is_clear(request.query_params)
        ignored = [
            f"the query option {quote(key)}" for key in list(request.query_params)[:MAX_PARTS]
        ]
        if is_upload(request.headers):
            added = await _add_upload(manager, name, request, author, ignored)
        else:
            added = await add_described(name, request, author)
        info = describe_added(manager, *added, author.caller)
        info.warnings += [f"{what} was ignored; {_WHERE_OPTIONS_GO}" for what in ignored]
        return tagged(response, info)

    as_text: dict[str, Any] = {"response_class": PlainTextResponse}

    @router.post("/load_lora_adapter", openapi_extra=documented(LoadLoraBody), **as_text)
    async def load_lora_adapter(request: Request) -> str:
        """vLLM's route. With `load_inplace` it adds a version to a name that exists."""
        body = await parsed(request, LoadLoraBody)
        name, adding = body.lora_name, Adding(author_of(request, body.lora_name))
        source = await asyncio.to_thread(permitted_source, name, SourceBody(source=body.lora_path))
        await manager.changes.add(name, source, replace=body.load_inplace, adding=adding)
        return f"Success: LoRA adapter '{name}' added successfully."

    @router.post("/unload_lora_adapter", openapi_extra=documented(UnloadLoraBody), **as_text)
    async def unload_lora_adapter(request: Request) -> str:
        """vLLM's route. It removes the adapter."""
        name = (await parsed(request, UnloadLoraBody)).lora_name
        await manager.changes.remove(name, author=author_of(request, name))
        return f"Success: LoRA adapter '{name}' removed successfully."

    return router


async def _add_upload(
    manager: AdapterManager, name: str, request: Request, author: Author, ignored: list[str]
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
            fields, unknown = await receive_upload(request, folder, limit)
        ignored += [f"the form field {quote(field)}" for field in unknown]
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
